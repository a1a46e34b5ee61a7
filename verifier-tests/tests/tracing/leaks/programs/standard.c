/* The entry points that every C library has. Then `standard N` leaks N more blocks, at once. */
#include "planted.h"

FRAME void tidy(void)
{
    TIDY(malloc(100), free(p));
    TIDY(calloc(1000, 1000), free(p));
    TIDY(aligned_alloc(4096, 4096), free(realloc(p, 1000000)));
}

FRAME void leaky(int more)
{
    void *place;
    LEAK(1, malloc(1));
    LEAK(2, calloc(1, 2));
    /* The C libraries end these by jumping to `memset`. */
    free(kept = malloc(4000));
    LEAK(4000, calloc(4, 1000));
    LEAK(80000, realloc(malloc(7), 80000));
    LEAK(64, reallocarray(malloc(7), 8, 8));
    LEAK(128, aligned_alloc(64, 128));
    LEAK(256, posix_memalign(&place, 256, 256) ? NULL : place);
    while (more-- > 0)
        LEAK(3, malloc(3));
}

int main(int argc, char **argv)
{
    leaky(argc > 1 ? atoi(argv[1]) : 0);
    tidy();
    PRINT_DUE();
}

/* tcmalloc's own entry points. Its header is in a package that replaces the system's libunwind. */
#include "planted.h"

void *tc_malloc(size_t), *tc_malloc_skip_new_handler(size_t), *tc_calloc(size_t, size_t);
void *tc_realloc(void *, size_t), *tc_memalign(size_t, size_t), *tc_valloc(size_t), *tc_pvalloc(size_t);
void *tc_new(size_t), *tc_newarray(size_t), *tc_new_nothrow(size_t, void *), *tc_new_aligned(size_t, size_t);
int tc_posix_memalign(void **, size_t, size_t);
void tc_free(void *), tc_cfree(void *), tc_free_sized(void *, size_t), tc_delete(void *);
void tc_deletearray_sized(void *, size_t), tc_delete_nothrow(void *, void *);
void tc_delete_aligned(void *, size_t), tc_delete_sized_aligned(void *, size_t, size_t);

FRAME void tidy(void)
{
    TIDY(tc_malloc(100), tc_free(p));
    TIDY(tc_malloc_skip_new_handler(100), tc_cfree(p));
    TIDY(malloc(100), tc_free_sized(p, 100));
    TIDY(tc_new(100), tc_delete(p));
    TIDY(tc_newarray(1000000), tc_deletearray_sized(p, 1000000));
    TIDY(tc_new_nothrow(100, NULL), tc_delete_nothrow(p, NULL));
    TIDY(tc_new_aligned(100, 64), tc_delete_aligned(p, 64));
    TIDY(tc_new_aligned(128, 64), tc_delete_sized_aligned(p, 128, 64));
    TIDY(tc_calloc(10, 10), free(tc_realloc(p, 100000)));
}

FRAME void leaky(void)
{
    void *place;
    LEAK(1, tc_malloc(1));
    LEAK(2, tc_malloc_skip_new_handler(2));
    LEAK(40, tc_calloc(4, 10));
    LEAK(800, tc_realloc(malloc(7), 800));
    LEAK(1600, tc_memalign(64, 1600));
    LEAK(3200, tc_posix_memalign(&place, 64, 3200) ? NULL : place);
    LEAK(6400, tc_valloc(6400));
    LEAK(12800, tc_pvalloc(12800));
    LEAK(25600, tc_new(25600));
    LEAK(5120000, tc_new_nothrow(5120000, NULL));
    LEAK(102400, tc_new_aligned(102400, 256));
}

int main(void)
{
    tidy();
    leaky();
    PRINT_DUE();
}

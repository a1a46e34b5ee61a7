/* jemalloc's own entry points. */
#include <jemalloc/jemalloc.h>

#include "planted.h"

static unsigned new_arena(void)
{
    unsigned arena;
    size_t size = sizeof arena;
    CHECK(mallctl("arenas.create", &arena, &size, NULL, 0) == 0);
    return arena;
}

static void empty_arena(unsigned arena, const char *how)
{
    char name[64];
    snprintf(name, sizeof name, "arena.%u.%s", arena, how);
    CHECK(mallctl(name, NULL, NULL, NULL, 0) == 0);
}

#define IN(arena) (MALLOCX_ARENA(arena) | MALLOCX_TCACHE_NONE)

FRAME void tidy(void)
{
    unsigned arena = new_arena();
    TIDY(mallocx(100, 0), dallocx(p, 0));
    TIDY(mallocx(100, MALLOCX_ALIGN(64)), sdallocx(p, 100, MALLOCX_ALIGN(64)));
    TIDY(mallocx(100, MALLOCX_ZERO), free(p));
    TIDY(malloc(100), dallocx(rallocx(p, 100000, 0), 0));
    TIDY(calloc(1000, 1000), kept = realloc(p, 0));
    TIDY(aligned_alloc(64, 128), free(p));
    TIDY(mallocx(100, IN(arena)), empty_arena(arena, "reset"));
    TIDY(mallocx(100, IN(arena)), empty_arena(arena, "destroy"));
}

FRAME void leaky(void)
{
    unsigned arena = new_arena();
    void *place;
    LEAK(1, malloc(1));
    LEAK(20, mallocx(20, 0));
    LEAK(300, rallocx(malloc(7), 300, 0));
    LEAK(4000, calloc(4, 1000));
    LEAK(50000, posix_memalign(&place, 64, 50000) ? NULL : place);
    /* The first grows within its size class, and the second can't. */
    LEAK(16, (place = malloc(9), xallocx(place, 16, 0, 0) == 16 ? place : NULL));
    LEAK(9, (place = malloc(9), xallocx(place, 1000, 0, 0) < 1000 ? place : NULL));
    kept = mallocx(600, IN(arena));
    empty_arena(arena, "reset");
    LEAK(700000, mallocx(700000, IN(arena)));
    empty_arena(arena, "purge");
}

int main(void)
{
    tidy();
    leaky();
    PRINT_DUE();
}

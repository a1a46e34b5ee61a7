/* mimalloc's own entry points, and its heaps. */
#include <mimalloc.h>

#include "planted.h"

FRAME void tidy(void)
{
    mi_heap_t *heap;
    TIDY(mi_malloc(100), mi_free(p));
    TIDY(mi_zalloc_small(100), mi_free_size(p, 100));
    TIDY(mi_malloc_aligned(100, 4096), mi_free_aligned(p, 4096));
    TIDY(mi_new_aligned(100, 64), mi_free_size_aligned(p, 100, 64));
    TIDY(mi_new_n(10, 10), mi_cfree(p));
    TIDY(mi_strdup("text"), free(mi_recalloc(p, 1000, 1000)));
    TIDY(mi_malloc(100), CHECK(!mi_reallocf(p, (size_t)1 << 62)));
    TIDY(mi_heap_malloc(heap = mi_heap_new(), 100), mi_heap_destroy(heap));
    TIDY(mi_heap_calloc(heap = mi_heap_new(), 10, 10), (mi_heap_delete(heap), mi_free(p)));
    TIDY((mi_heap_set_default(heap = mi_heap_new()), malloc(100)), mi_heap_destroy(heap));
}

/* A heap is a block too, so it is not made in `leaky`. */
FRAME void leaky(mi_heap_t *kept_heap, mi_heap_t *deleted)
{
    void *place = NULL;
    LEAK(1, mi_malloc_small(1));
    LEAK(2, mi_zalloc(2));
    LEAK(4, mi_mallocn(2, 2));
    LEAK(8, mi_strdup("1234567"));
    LEAK(4, mi_strndup("1234567", 3));
    LEAK(16, mi_expand(mi_malloc(9), 16));
    LEAK(32, mi_malloc_aligned_at(32, 64, 8));
    LEAK(64, mi_calloc_aligned(8, 8, 4096));
    LEAK(128, mi_realloc_aligned(mi_malloc(7), 128, 256));
    LEAK(256, mi_reallocn(mi_malloc(7), 16, 16));
    LEAK(512, mi_reallocarr(&place, 16, 32) ? NULL : place);
    LEAK(1024, mi_posix_memalign(&place, 64, 1024) ? NULL : place);
    LEAK(2048, mi_memalign(64, 2048));
    LEAK(4096, mi_new(4096));
    LEAK(8192, mi_new_reallocn(mi_new_nothrow(7), 2, 4096));
    LEAK(16384, mi_heap_zalloc_aligned(kept_heap, 16384, 64));
    LEAK(32768, mi_heap_recalloc(kept_heap, mi_heap_malloc(kept_heap, 7), 2, 16384));
    LEAK(65536, mi_heap_mallocn(deleted, 2, 32768));
}

int main(void)
{
    mi_heap_t *deleted = mi_heap_new();
    tidy();
    leaky(mi_heap_new(), deleted);
    /* The next heap gets the address of the deleted one, whose blocks live on. */
    mi_heap_delete(deleted);
    mi_heap_destroy(mi_heap_new());
    PRINT_DUE();
}

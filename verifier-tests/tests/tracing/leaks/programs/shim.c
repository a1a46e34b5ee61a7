/* An allocator to preload that jumps through pointers. `malloc` goes to the C library's, and `calloc`
 * to a function of no known name, whose return can't be found. */
#include <string.h>

void *__libc_malloc(size_t);
void __libc_free(void *);

static void *cleared(size_t count, size_t size)
{
    static char pool[1 << 16];
    static size_t used;
    if (count * size != 2)
        return memset(__libc_malloc(count * size), 0, count * size);
    return pool + (used += 16);
}

static struct {
    void *(*malloc)(size_t);
    void *(*calloc)(size_t, size_t);
} functions = {__libc_malloc, cleared}, *volatile table = &functions;

void *malloc(size_t size) { return table->malloc(size); }
void *calloc(size_t count, size_t size) { return table->calloc(count, size); }
void free(void *block) { __libc_free(block); }

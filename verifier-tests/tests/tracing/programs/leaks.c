/* Each way to allocate, with blocks that are freed and blocks that are not. */
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/wait.h>
#include <unistd.h>

#include "burn.h"

static void *volatile kept;
static volatile size_t too_much = SIZE_MAX / 2;

FRAME void by_malloc(long times)
{
    while (times-- > 0) {
        kept = malloc(100);
        free(kept = malloc(7));
    }
}

FRAME void by_calloc(void)
{
    kept = calloc(12, 25);
    free(kept = calloc(3, 5));
}

FRAME void *small(void)
{
    return malloc(16);
}

/* Only the last size counts, and for the stack that asked for it. */
FRAME void by_realloc(void)
{
    kept = realloc(realloc(small(), 24), 200000);
}

FRAME void from_null(void)
{
    kept = NULL;
    kept = realloc(kept, 33);
    kept = realloc(small(), 0);
    kept = reallocarray(NULL, 4, 11);
}

FRAME void refused(void)
{
    void *place = NULL;
    CHECK((kept = realloc(small(), too_much)) == NULL && (kept = malloc(too_much)) == NULL);
    CHECK(posix_memalign(&place, 3, 64) != 0);
}

FRAME void aligned(void)
{
    void *place;
    kept = aligned_alloc(64, 128);
    kept = memalign(8, 1000);
    kept = valloc(10000);
    CHECK(posix_memalign(&place, 256, 100000) == 0 && posix_memalign(&place, 16, 5) == 0);
    free(place);
}

/* It frees what another thread allocated. */
FRAME void *in_thread(void *block)
{
    by_malloc(500);
    free(block);
    return NULL;
}

FRAME void threads(void)
{
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        CHECK(pthread_create(&threads[i], NULL, in_thread, malloc(9)) == 0);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
}

/* The child's `free` is of its own copy. */
FRAME void shared(void)
{
    void *block = kept = malloc(55);
    if (fork() == 0) {
        free(block);
        kept = malloc(1);
        _exit(0);
    }
    wait(NULL);
}

int main(void)
{
    by_malloc(10);
    by_calloc();
    by_realloc();
    from_null();
    refused();
    aligned();
    threads();
    shared();
    return 0;
}

/* Each way to allocate, with blocks that are freed and blocks that are not. */
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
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

/* Most killed children die inside malloc, and later tasks reuse their task_struct's address. */
FRAME void killed(void)
{
    for (int i = 0; i < 60; i++) {
        pid_t child = fork();
        if (child == 0 && i % 2 == 0) {
            by_malloc(1);
            _exit(0);
        }
        while (child == 0)
            free(kept = small());
        if (i % 2 == 1) {
            usleep(10000);
            kill(child, SIGKILL);
        }
        wait(NULL);
    }
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "killed") == 0) {
        killed();
        return 0;
    }
    if (argc == 2 && strcmp(argv[1], "exec") == 0) {
        by_malloc(10);
        CHECK(execl(argv[0], argv[0], NULL));
    }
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

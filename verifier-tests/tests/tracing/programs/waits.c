/* Waits and work in known places. Each mode prints the microseconds that it saw pass. */
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "burn.h"

static long microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000L + now.tv_nsec / 1000;
}

FRAME void nap(long ms)
{
    usleep(ms * 1000);
}

FRAME void often(void)
{
    for (int i = 0; i < 20; i++)
        nap(5);
}

FRAME void once(void)
{
    nap(300);
}

FRAME void *for_ever(void *unused)
{
    pause();
    return unused;
}

FRAME void leaf(void)
{
    KEEP(0);
}

/* Each thread has a stack of another depth, so that a frame from another's walk shows. */
FRAME void descend(long depth, long hits)
{
    if (depth > 0)
        descend(depth - 1, hits);
    else
        while (hits-- > 0)
            leaf();
}

/* Each of the 2^depth paths is another stack. */
FRAME void branch(long depth)
{
    if (depth == 0) {
        leaf();
    } else {
        branch(depth - 1);
        branch(depth - 1);
    }
}

static long hits;

FRAME void *rival(void *depth)
{
    descend((long)depth, hits);
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t threads[8];
    long start = microseconds();
    if (argc == 3 && strcmp(argv[1], "rivals") == 0) {
        hits = atol(argv[2]);
        for (long i = 0; i < 8; i++)
            CHECK(pthread_create(&threads[i], NULL, rival, (void *)(30 + i)) == 0);
        for (int i = 0; i < 8; i++)
            pthread_join(threads[i], NULL);
    } else if (argc == 2 && strcmp(argv[1], "unattended") == 0) {
        /* The parent is ehbpf, which reads nothing while it is stopped. */
        CHECK(kill(getppid(), SIGSTOP) == 0);
        branch(15);
        CHECK(kill(getppid(), SIGCONT) == 0);
    } else if (argc == 2 && strcmp(argv[1], "stuck") == 0) {
        for_ever(NULL);
    } else {
        often();
        burn(200);
        once();
    }
    printf("%ld\n", microseconds() - start);
    return 0;
}

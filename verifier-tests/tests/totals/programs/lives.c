/* lives N: N threads, one after another, each of which works for 0.4 ms and sleeps for 0.4 ms.
 * It prints how many microseconds they lived in all, from just before each one's creation. */
#include "common.h"

static long lived, created;

static long now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

FRAME void work(void) { spend(400); }
FRAME void rest(void) { usleep(400); }

FRAME void *life(void *unused)
{
    work();
    rest();
    lived += now_us() - created;
    return unused;
}

int main(int argc, char **argv)
{
    for (int left = argc > 1 ? atoi(argv[1]) : 1000; left; left--) {
        pthread_t thread;
        created = now_us();
        pthread_create(&thread, 0, life, 0);
        pthread_join(thread, 0);
    }
    printf("%ld\n", lived);
}

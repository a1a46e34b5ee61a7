/* Work that follows a timer, in two equal halves.
 * `timer`: it wakes at exactly every 10 ms, and spends 0.4 s in each half.
 * `naps`: it takes short sleeps, whose slack lets any interrupt end them, and spends 0.1 s in each half. */
#include "common.h"
#include <string.h>

FRAME void first(long us) { spend(us); }
FRAME void second(long us) { spend(us); }

static void on_timer(void)
{
    struct timespec next;
    clock_gettime(CLOCK_MONOTONIC, &next);
    for (int i = 0; i < 200; i++) {
        next.tv_nsec += 10000000;
        next.tv_sec += next.tv_nsec / 1000000000;
        next.tv_nsec %= 1000000000;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &next, 0);
        first(2000);
        second(2000);
    }
}

static void after_naps(void)
{
    for (int i = 0; i < 5000; i++) {
        usleep(200);
        first(20);
        second(20);
    }
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "timer") == 0)
        on_timer();
    else
        after_naps();
}

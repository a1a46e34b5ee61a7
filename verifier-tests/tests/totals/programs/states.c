/* Its threads are each in another state. It prints each one's function and id, and then `ready`. */
#include "common.h"
#include <signal.h>

static pthread_mutex_t first = PTHREAD_MUTEX_INITIALIZER, second = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t both_hold_one;

#define INTRODUCE() dprintf(1, "%s %d\n", __func__, gettid())

FRAME void deadlock(pthread_mutex_t *one, pthread_mutex_t *other)
{
    pthread_mutex_lock(one);
    pthread_barrier_wait(&both_hold_one);
    pthread_mutex_lock(other); /* Both threads stop on this line. */
}

FRAME void *forwards(void *unused)
{
    INTRODUCE();
    deadlock(&first, &second);
    return unused;
}

FRAME void *backwards(void *unused)
{
    INTRODUCE();
    deadlock(&second, &first);
    return unused;
}

FRAME void handler(int number)
{
    for (;; number++)
        pause();
}

FRAME void descend(int frames)
{
    char local[256];
    __asm__ volatile("" : : "r"(local) : "memory");
    if (frames > 1)
        descend(frames - 1);
    else
        raise(SIGUSR1);
}

/* Its stack spans many pages, and a signal's frame. */
FRAME void *signalled(void *unused)
{
    INTRODUCE();
    descend(200);
    return unused;
}

FRAME void *spinning(void *unused)
{
    INTRODUCE();
    for (;;)
        __asm__ volatile("");
    return unused;
}

int main(void)
{
    void *(*functions[])(void *) = {forwards, backwards, signalled, spinning};
    pthread_t thread;
    alarm(120);
    signal(SIGUSR1, handler);
    pthread_barrier_init(&both_hold_one, 0, 2);
    for (int i = 0; i < 4; i++)
        pthread_create(&thread, 0, functions[i], 0);
    usleep(300000);
    dprintf(1, "ready\n");
    return pthread_join(thread, 0);
}

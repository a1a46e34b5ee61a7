/* crowd N: N threads wait. At the end of standard input, each hundredth allocates, and so does a
 * child of the last. */
#include <pthread.h>
#include <semaphore.h>

#include "planted.h"

static sem_t go, done;
static long threads;

FRAME void leaky(void) { kept = malloc(10); }

static void *in_thread(void *number)
{
    if ((long)number % 100 == 0) {
        sem_wait(&go);
        leaky();
        if ((long)number == threads && fork() == 0) {
            leaky();
            _exit(0);
        }
        if ((long)number == threads)
            wait(NULL);
        sem_post(&done);
    }
    for (;;)
        pause();
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t thread;
    pthread_attr_t small;
    CHECK(argc == 2 && sem_init(&go, 0, 0) == 0 && sem_init(&done, 0, 0) == 0);
    threads = atol(argv[1]);
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 1 << 17);
    pthread_attr_setguardsize(&small, 0);
    for (long number = 1; number <= threads; number++)
        CHECK(pthread_create(&thread, &small, in_thread, (void *)number) == 0);
    CHECK(write(1, "\n", 1) == 1 && getchar() != 0);
    for (long i = 0; i < threads / 100; i++)
        sem_post(&go);
    for (long i = 0; i < threads / 100; i++)
        sem_wait(&done);
}

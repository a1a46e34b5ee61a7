/* Threads and children, each of which burns a known time. */
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "modes.h"

#define MS 200

/* The test closes our standard input once the profiler has attached. */
static void wait_for_profiler(void)
{
    char byte;
    CHECK(read(0, &byte, 1) == 0);
}

static void say_ready(void)
{
    CHECK(write(1, "\n", 1) == 1);
}

#define TASK(name)                      \
    FRAME void *name(void *argument)    \
    {                                   \
        wait_for_profiler();            \
        burn(MS);                       \
        return argument;                \
    }
TASK(old_thread)
TASK(new_thread)
TASK(old_child)
TASK(new_child)

static pthread_t start_thread(void *(*task)(void *))
{
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, task, NULL) == 0);
    return thread;
}

FRAME void start_child(void *(*task)(void *))
{
    if (fork() == 0) {
        task(NULL);
        _exit(0);
    }
}

FRAME void family(UNUSED char **arguments)
{
    start_child(old_child);
    pthread_t old = start_thread(old_thread);
    say_ready();
    wait_for_profiler();
    start_child(new_child);
    pthread_join(start_thread(new_thread), NULL);
    pthread_join(old, NULL);
    while (wait(NULL) > 0)
        ;
}

static pthread_t main_thread;

FRAME void *survivor(void *argument)
{
    pthread_join(main_thread, NULL);
    say_ready();
    wait_for_profiler();
    burn(MS);
    return argument;
}

FRAME void leaderless(UNUSED char **arguments)
{
    main_thread = pthread_self();
    start_thread(survivor);
    pthread_exit(NULL);
}

FRAME void *worker(void *argument)
{
    prctl(PR_SET_NAME, "worker");
    printf("%d %d\n", getpid(), gettid());
    burn(MS);
    return argument;
}

FRAME void named(UNUSED char **arguments)
{
    pthread_join(start_thread(worker), NULL);
}

FRAME void brief(void)
{
    burn(10);
}

FRAME void forks(UNUSED char **arguments)
{
    burn(20);
    usleep(500000);
    stop_profiler();
    for (int i = 0; i < 40; i++) {
        if (fork() == 0) {
            brief();
            _exit(0);
        }
        wait(NULL);
    }
    resume_profiler();
}

FRAME void endless(UNUSED char **arguments)
{
    burn(50);
    say_ready();
    burn(60000);
}

int main(UNUSED int argc, char **argv)
{
    MODE(family) MODE(leaderless) MODE(named) MODE(forks) MODE(endless)
    return 2;
}

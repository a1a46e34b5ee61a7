/* calls MODE [COUNT]: makes a known number of calls from known stacks. */
#define _SDT_HAS_SEMAPHORES 1
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <string.h>
#include <sys/sdt.h>
#include <sys/wait.h>
#include <unistd.h>

#include "burn.h"

#define TIMES(n) for (long turn = 0; turn < (n); turn++)

__attribute__((section(".probes"))) volatile unsigned short calls_tick_semaphore;
static long count;

/* It has two call sites, whose arguments are in different places. */
INLINED void tick(long amount)
{
    if (calls_tick_semaphore)
        DTRACE_PROBE1(calls, tick, amount);
}

FRAME long leaf(long amount)
{
    tick(amount);
    return 2 * amount;
}

FRAME long middle(long amount)
{
    return leaf(amount) + 1;
}

FRAME long outer(long amount)
{
    tick(1000);
    return middle(amount) + 1;
}

FRAME long descend(long depth)
{
    long result = depth ? descend(depth - 1) : leaf(0);
    KEEP(result);
    return result;
}

FRAME long many(long a, long b, long c, long d, long e, long f, long g, long h, long i)
{
    return a + b + c + d + e + f + g + h + i;
}

FRAME void nest(void)
{
    TIMES(count) outer(3);
    descend(3);
    many(1, 2, 3, 4, 5, 6, 7, 8, 9);
}

FRAME void *in_thread(void *times)
{
    TIMES((long)times) leaf(1);
    return NULL;
}

FRAME void in_child(void)
{
    sched_yield();
    leaf(1);
    _exit(0);
}

/* On one CPU, so that the kernel often switches straight from a parent to its child. */
FRAME void churn(void)
{
    cpu_set_t one = {0};
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
    TIMES(count) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (child == 0)
            in_child();
        CHECK(waitpid(child, NULL, 0) == child);
        leaf(1);
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, in_thread, (void *)1) == 0);
        pthread_join(thread, NULL);
        leaf(1);
    }
}

/* The churn is in a grandchild, by fork alone, and then in this process. */
FRAME void family(void)
{
    TIMES(2) {
        if (fork() > 0) {
            wait(NULL);
            if (turn > 0)
                return;
            break;
        }
    }
    usleep(300000);
    churn();
}

FRAME void flood(void)
{
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, in_thread, (void *)(count / 2)) == 0);
    TIMES(count / 4) middle(1);
    TIMES(count / 4) descend(turn % 50);
    pthread_join(thread, NULL);
}

FRAME void take(size_t bytes)
{
    void *block = malloc(bytes);
    KEEP(block);
    free(block);
}

FRAME void small(void)
{
    TIMES(count) take(24);
}

FRAME void growing(void)
{
    TIMES(count) take(1000 + turn);
}

FRAME void later(void)
{
    void *library = dlopen("./liblate.so", RTLD_NOW);
    CHECK(library);
    void (*work)(void) = dlsym(library, "late_work");
    TIMES(count) work();
    /* An installed library, which the program doesn't link to. */
    CHECK(library = dlopen("libm.so.6", RTLD_NOW));
    double (*root)(double) = dlsym(library, "cbrt");
    TIMES(count) root(8);
}

FRAME void strings(void)
{
    static char from[100] = "text", to[100];
    void *(*volatile copy)(void *, const void *, size_t) = memcpy;
    void *(*volatile fill)(void *, int, size_t) = memset;
    TIMES(count) {
        fill(to, 'x', 77);
        CHECK(to[76] == 'x' && to[77] == 0);
        copy(to, from, 5);
        CHECK(strcmp(to, "text") == 0);
    }
}

FRAME void writes(void)
{
    int nowhere = open("/dev/null", O_WRONLY);
    TIMES(count) CHECK(write(nowhere, "0123456", 7) == 7);
}

/* For each byte of input: runs nest() if it is 'n', and prints the semaphore. */
FRAME void serve(void)
{
    char order = 0;
    do {
        if (order == 'n')
            nest();
        CHECK(write(1, &"0123456789"[calls_tick_semaphore % 10], 1) == 1);
    } while (read(0, &order, 1) == 1);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } modes[] = {
        {"nest", nest},   {"family", family},   {"flood", flood},   {"allocate", small}, {"allocate", growing},
        {"later", later}, {"strings", strings}, {"writes", writes}, {"serve", serve},
    };
    count = argc > 2 ? atol(argv[2]) : 10;
    TIMES((long)(sizeof modes / sizeof *modes)) {
        if (argc > 1 && strstr(argv[1], modes[turn].name))
            modes[turn].run();
    }
    return 0;
}

/* Visits each kind of control flow that is hard to unwind through, briefly. */
#define _GNU_SOURCE
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#define FRAME static __attribute__((noipa, noinline))
#define KEEP(pointer) __asm__ volatile("" : : "r"(pointer) : "memory")

static volatile int visits;

FRAME int visit(int n)
{
    visits++;
    return n;
}

static jmp_buf escape;

FRAME void descend(int depth)
{
    if (depth > 0)
        descend(depth - 1);
    else if (visit(1))
        longjmp(escape, 1);
    visit(depth);
}

FRAME void jumps(void)
{
    if (!setjmp(escape))
        descend(3);
}

static sigjmp_buf recovery;

FRAME void handler(int signal)
{
    visit(signal);
    if (signal == SIGUSR1)
        raise(SIGUSR2);
    if (signal == SIGILL)
        siglongjmp(recovery, 1);
}

FRAME void trap_at_entry(void)
{
#ifdef __aarch64__
    /* On aarch64, __builtin_trap raises SIGTRAP, which the tracer takes for its own. */
    __asm__("udf 0");
    __builtin_unreachable();
#else
    __builtin_trap();
#endif
}

FRAME void signals(void)
{
    static char stack[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler}, NULL);
    sigaction(SIGUSR2, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK}, NULL);
    sigaction(SIGILL, &(struct sigaction){.sa_handler = handler}, NULL);
    raise(SIGUSR1);
    if (!sigsetjmp(recovery, 1))
        trap_at_entry();
}

#ifdef __GLIBC__
static ucontext_t caller, callee;

FRAME void coroutine(void)
{
    visit(1);
    swapcontext(&callee, &caller);
    visit(2);
}

FRAME void contexts(void)
{
    static char stack[1 << 16];
    getcontext(&callee);
    callee.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    callee.uc_link = &caller;
    makecontext(&callee, coroutine, 0);
    swapcontext(&caller, &callee);
    swapcontext(&caller, &callee);
}
#endif

#include "fibers.h"

FRAME void *worker(void *argument)
{
    visit(3);
    return argument;
}

FRAME void tasks(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, worker, NULL);
    pthread_join(thread, NULL);
    if (fork() == 0)
        _exit(visit(0));
    wait(NULL);
    if (vfork() == 0)
        _exit(0);
    wait(NULL);
}

FRAME __attribute__((cold)) void rare(void)
{
    visit(4);
}

FRAME int branches(int n)
{
    int before = visit(n);
    switch (n) {
    case 0: return visit(10) + before;
    case 1: return visit(11) * before;
    case 2: rare(); return before;
    case 3: return visit(13) - before;
    case 4: return visit(14) ^ before;
    case 5: return visit(15);
    case 6: abort();
    }
    return 0;
}

FRAME int interpret(const unsigned char *code)
{
    static const void *const operations[] = {&&stop, &&add, &&twice};
    int value = 0;
    goto *operations[*code++];
add:
    value += visit(1);
    goto *operations[*code++];
twice:
    value *= visit(2);
    goto *operations[*code++];
stop:
    return value;
}

FRAME int many_arguments(int a, int b, int c, int d, int e, int f, int g, int h, int i)
{
    char aligned[64] __attribute__((aligned(64)));
    char variable[a];
    KEEP(aligned);
    KEEP(variable);
    return visit(a + b + c + d + e + f + g) + h + i;
}

#ifdef __ARM_FEATURE_SVE
FRAME void vectors(void)
{
    __SVInt64_t first, second;
    KEEP(&first);
    KEEP(&second);
    visit(6);
}
#endif

FRAME void frames(void)
{
    char large[40000];
    KEEP(large);
#ifdef __ARM_FEATURE_SVE
    vectors();
#endif
    many_arguments(9000, 2, 3, 4, 5, 6, 7, 8, 9);
}

FRAME int compare(const void *a, const void *b)
{
    return *(const char *)a - *(const char *)b;
}

FRAME void library(void)
{
    char *text = malloc(64);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    snprintf(text, 64, "%s %5ld %g", "at", now.tv_nsec, strtod("1.5e10", NULL));
    qsort(text, strlen(text), 1, compare);
    puts(text);
    free(text);
}

FRAME void at_exit(void)
{
    visit(5);
}

int main(void)
{
    atexit(at_exit);
    jumps();
    signals();
#ifdef __GLIBC__
    contexts();
#endif
    fibers();
    tasks();
    for (int n = 0; n < 6; n++)
        branches(n);
    interpret((const unsigned char[]){1, 2, 1, 0});
    frames();
    library();
    return 0;
}

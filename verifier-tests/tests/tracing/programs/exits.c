/* exits MODE: functions that end in every way there is. It fails unless each does what it should. */
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <setjmp.h>
#include <stddef.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include "burn.h"

#define TIMES(n) for (long turn = 0; turn < (n); turn++)

static jmp_buf back;
static volatile long sink;

/* It leaves by longjmp if it is given 0. */
FRAME long callee(long value)
{
    if (!value)
        longjmp(back, 1);
    return value;
}

FRAME long jumper(long value) { return callee(value); }

FRAME long chooser(long value) { return value > 100 ? jumper(value) : 1; }

/* Returns 10 from `jumper` ten times, and calls `callee` directly in between. */
FRAME void tail(void)
{
    TIMES(10) CHECK(jumper(10) == 10 && callee(1000) == 1000);
    TIMES(3) CHECK(chooser(200) == 200 && chooser(5) == 1);
}

/* One call site calls `jumper`, which never returns, and then `callee`, at the same depth. */
FRAME void abandoned(void)
{
    static long (*const volatile functions[])(long) = {jumper, callee, jumper, jumper};
    static const volatile long values[] = {0, 1000, 0, 7};
    for (volatile int index = 0; index < 4; index++)
        if (!setjmp(back))
            sink = functions[index](values[index]);
    CHECK(sink == 7);
}

FRAME long length(const char *text) { return (long)strlen(text); }

/* Through the PLT, to an IFUNC of another file. */
FRAME void imported(void)
{
    static const char *volatile text = "four";
    TIMES(10) CHECK(length("seven!!") == 7 && strlen(text) == 4);
}

FRAME long unknown(long (*function)(long)) { return function(5); }

FRAME void indirect(void) { TIMES(4) CHECK(unknown(callee) == 5); }

__attribute__((cold)) FRAME void complain(void) { sink++; }

/* This function has a cold part and a jump table. */
FRAME long branchy(long value)
{
    switch (value) {
    case 0: return sink * 0 + 1;
    case 1: sink = 1; return 2;
    case 2: return callee(4);
    case 3: complain(); return 8;
    case 4: sink = callee(1); return 16;
    case 5: sink += 5; return 32;
    case 6: complain(); complain(); return callee(64);
    default: return 128;
    }
}

FRAME void branches(void) { TIMES(8) CHECK(branchy(turn) == 1 << turn); }

FRAME long odd(long left);
FRAME long even(long left) { return left ? odd(left - 1) : 1; }
FRAME long odd(long left) { return left ? even(left - 1) : 0; }

FRAME void mutual(void) { CHECK(even(10) == 1); }

FRAME long deep(long left)
{
    long below = left ? deep(left - 1) : 0;
    sink = below;
    return below + 1;
}

/* The kernel's own uretprobes nest only 64 deep. */
FRAME void recursion(void) { CHECK(deep(199) == 200); }

/* Its loop starts at its first instruction, and its tail call is conditional. */
long countdown(long left, long value);
__asm__(".text; .globl countdown; .type countdown, %function; countdown: .cfi_startproc\n"
#ifdef __x86_64__
        "dec %rdi; jg countdown; mov %rsi, %rdi; cmp $9, %rsi; jg callee; mov $1, %eax; ret\n"
#else
        "subs x0, x0, 1; b.gt countdown; mov x0, x1; cmp x1, 9; b.gt callee; mov x0, 1; ret\n"
#endif
        ".cfi_endproc; .size countdown, . - countdown");

FRAME void looping(void) { CHECK(countdown(5, 20) == 20 && countdown(5, 2) == 1); }

static ucontext_t coroutine, resumer;
static char coroutine_stack[1 << 16];

FRAME long pausing(void)
{
    swapcontext(&coroutine, &resumer);
    return 9;
}

FRAME void in_coroutine(void) { sink = pausing(); }

FRAME void *resume(void *unused)
{
    swapcontext(&resumer, &coroutine);
    return unused;
}

/* A call that one thread makes returns on another. */
FRAME void migrating(void)
{
    pthread_t thread;
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = coroutine_stack, .ss_size = sizeof coroutine_stack};
    coroutine.uc_link = &resumer;
    makecontext(&coroutine, in_coroutine, 0);
    resume(0);
    CHECK(!pthread_create(&thread, 0, resume, 0) && !pthread_join(thread, 0) && sink == 9);
}

FRAME long split(void) { return fork() ? 1 : 10; }

/* The parent and each child return from the same call. */
FRAME void forking(void)
{
    int status;
    TIMES(3) {
        if (split() == 10)
            _exit(0);
        CHECK(wait(&status) > 0 && !status);
    }
}

/* These read their own return address, or return twice. */
FRAME void peculiar(void)
{
    CHECK(dlsym(RTLD_NEXT, "strlen"));
    if (!_setjmp(back))
        callee(0);
    if (!vfork())
        _exit(0);
    CHECK(wait(0) > 0);
}

/* Any system call but exit_group kills it, as that of the kernel's uretprobes once did. */
FRAME void filtered(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
    TIMES(5) CHECK(jumper(3) == 3);
    _exit(0);
}

int main(int count, char **arguments)
{
#define MODE(name) if (count > 1 && !strcmp(arguments[1], #name)) return name(), 0
    MODE(tail);
    MODE(abandoned);
    MODE(imported);
    MODE(indirect);
    MODE(branches);
    MODE(mutual);
    MODE(recursion);
    MODE(looping);
    MODE(migrating);
    MODE(forking);
    MODE(peculiar);
    MODE(filtered);
    return 2;
}

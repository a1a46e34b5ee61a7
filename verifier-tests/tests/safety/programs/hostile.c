/* hostile MS [ROUNDS]: spends MS in each state that a walk must give up on, under its name. */
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "burn.h"

typedef void loop(void);
loop loop_by_sp, loop_by_fp, loop_signal, loop_standing, loop_creeping, loop_endless, loop_in_data;
void run_on(long turns, uintptr_t stack, loop *where);

#define WORDS 512
/* The return address of the call at the end of a loop. */
#ifdef __aarch64__
#define INSIDE(function) ((uintptr_t)function + 16)
#else
#define INSIDE(function) ((uintptr_t)function + 9)
#endif

static _Alignas(4096) uintptr_t stack[WORDS];
static long ms;
static sigjmp_buf recovery;

static void state(const char *name, uintptr_t sp, loop *where)
{
    prctl(PR_SET_NAME, name);
    REPEAT_FOR(ms)
        run_on(TURNS, sp, where);
}

/* On a stack that starts with a frame record of itself and `caller`. */
static void on_record(const char *name, uintptr_t caller, loop *where)
{
    stack[0] = (uintptr_t)stack;
    stack[1] = caller;
    state(name, (uintptr_t)stack, where);
}

FRAME void loop_in_handler(int number)
{
    REPEAT_FOR(ms)
        spin(TURNS);
    siglongjmp(recovery, number);
}

static void each_state(void)
{
    state("unmapped", 0x10000, loop_by_sp);
    state("kernel", 0xffff888000100000, loop_by_sp);
    state("wrapping", -16, loop_by_sp);
    on_record("looped", INSIDE(loop_by_fp), loop_by_fp);
    /* Two frames that call each other, far enough apart to be on two stacks. */
    stack[0] = (uintptr_t)&stack[WORDS - 2];
    stack[WORDS - 2] = (uintptr_t)stack;
    stack[WORDS - 1] = INSIDE(loop_by_fp);
    state("looped-stacks", (uintptr_t)stack, loop_by_fp);
    on_record("looped-signal", (uintptr_t)loop_signal, loop_signal);
    on_record("standing", INSIDE(loop_standing), loop_standing);
    on_record("creeping", 0, loop_creeping);
    on_record("endless", 0, loop_endless);
    on_record("return-to-data", (uintptr_t)&ms, loop_by_sp);
    on_record("run-in-data", 1, loop_in_data);

    /* A few frames that could be true, then noise. */
    srandom(1);
    for (int word = 0; word < WORDS; word++)
        stack[word] = word < 8 ? INSIDE(loop_by_sp) : (uintptr_t)random() * random();
    state("corrupted", (uintptr_t)stack, loop_by_sp);

    prctl(PR_SET_NAME, "jump-to-data");
    if (sigsetjmp(recovery, 1) == 0)
        ((loop *)stack)();
}

int main(int argc, char **argv)
{
    ms = duration_ms(argc, argv);
    signal(SIGSEGV, loop_in_handler);
    CHECK(mprotect(loop_in_data, 65536, PROT_READ | PROT_EXEC) == 0);
    for (int round = argc > 2 ? atoi(argv[2]) : 1; round > 0; round--)
        each_state();
    return 0;
}

/* Stacks that are hard to copy or to count. */
#include "modes.h"

FRAME void untouched(long ms)
{
    char local[1 << 20];
    KEEP(local);
    burn(ms);
}

FRAME void filled(int frames)
{
    char local[512 << 10];
    memset(local, 1, sizeof local);
    KEEP(local);
    if (frames > 1)
        filled(frames - 1);
    else
        burn(20);
}

FRAME void handler(UNUSED int number)
{
    burn(50);
}

FRAME void sparse(UNUSED char **arguments)
{
    untouched(50);
}

FRAME void dense(char **arguments)
{
    filled(atoi(arguments[0]));
}

FRAME void signal_stack(UNUSED char **arguments)
{
    stack_t stack = {.ss_sp = malloc(1 << 16), .ss_size = 1 << 16};
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_ONSTACK};
    CHECK(sigaltstack(&stack, NULL) == 0 && sigaction(SIGUSR1, &action, NULL) == 0);
    kill(getpid(), SIGUSR1);
}

/* Two call sites a level, so that nearly every sample has a new stack with the same names. */
FRAME void branch(int depth, long path)
{
    if (depth == 1) {
        burn(1);
    } else if (path & 1) {
        branch(depth - 1, path >> 1);
        __asm__ volatile("nop");
    } else {
        branch(depth - 1, path >> 1);
    }
}

/* With an argument, the profiler is stopped once it has had time to settle. */
FRAME void varied(char **arguments)
{
    usleep(300000);
    if (arguments[0])
        stop_profiler();
    long path = 0;
    REPEAT_FOR(1000)
        branch(200, path++);
    resume_profiler();
}

int main(UNUSED int argc, char **argv)
{
    MODE(sparse) MODE(dense) MODE(signal_stack) MODE(varied)
    return 2;
}

/* A call on another stack, with exact CFI (CFA in the frame pointer), as stacker and OCaml 5 make them.
 * The new stack lies above the old one, so the CFA falls at the switch. */
#include "burn.h"
#include <pthread.h>
#include <unistd.h>

enum { SIZE = 1 << 18 };
static char stacks[2][SIZE] __attribute__((aligned(4096)));

void on_stack(long ms, void (*work)(long), char *top);
#ifdef __aarch64__
__asm__(".text; .type on_stack, %function; on_stack: .cfi_startproc\n"
        "stp x29, x30, [sp, -16]!; .cfi_def_cfa_offset 16; .cfi_offset x29, -16; .cfi_offset x30, -8\n"
        "mov x29, sp; .cfi_def_cfa_register x29\n"
        "mov sp, x2; blr x1; mov sp, x29\n"
        "ldp x29, x30, [sp], 16; .cfi_def_cfa sp, 0; .cfi_restore x29; .cfi_restore x30\n"
        "ret; .cfi_endproc; .size on_stack, . - on_stack");
#else
__asm__(".text; .type on_stack, @function; on_stack: .cfi_startproc\n"
        "push %rbp; .cfi_def_cfa_offset 16; .cfi_offset rbp, -16\n"
        "mov %rsp, %rbp; .cfi_def_cfa_register rbp\n"
        "mov %rdx, %rsp; call *%rsi\n"
        "leave; .cfi_def_cfa rsp, 8\n"
        "ret; .cfi_endproc; .size on_stack, . - on_stack");
#endif

FRAME void *worker(void *ms)
{
    on_stack((long)ms, burn, stacks[1] + SIZE);
    return 0;
}

int main(int argc, char **argv)
{
    pthread_t thread;
    pthread_attr_t attributes;
    /* A sample that is taken before the tables are loaded has a copy of only one stack. */
    usleep(300000);
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, stacks[0], SIZE);
    CHECK(pthread_create(&thread, &attributes, worker, (void *)duration_ms(argc, argv)) == 0);
    return pthread_join(thread, 0);
}

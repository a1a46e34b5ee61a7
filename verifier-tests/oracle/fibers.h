/* Fibers in assembly with no CFI, with both kinds of root. */

/* Saves the caller's registers on its stack and the stack pointer in `from`, and resumes `to`. */
void switch_fiber(void **from, void *to);
/* Returns a fiber that runs `function`, and then returns to a label that calls `leave_fiber`. */
void *make_fiber(void **top, void (*function)(void));
/* Calls the function in the first saved register. It has no caller. */
__attribute__((visibility("hidden"))) void fiber_entry(void);

#ifdef __aarch64__
enum { SAVED_WORDS = 14, RESUME_AT = 12 };
__asm__(".pushsection .text; .p2align 4\n"
        ".type switch_fiber, %function; switch_fiber:\n"
        "sub sp, sp, 112; stp x19, x20, [sp]; stp x21, x22, [sp, 16]; stp x23, x24, [sp, 32]\n"
        "stp x25, x26, [sp, 48]; stp x27, x28, [sp, 64]; stp x29, x30, [sp, 80]; str x30, [sp, 96]\n"
        "mov x2, sp; str x2, [x0]; mov sp, x1\n"
        "ldp x19, x20, [sp]; ldp x21, x22, [sp, 16]; ldp x23, x24, [sp, 32]\n"
        "ldp x25, x26, [sp, 48]; ldp x27, x28, [sp, 64]; ldp x29, x30, [sp, 80]; ldr x3, [sp, 96]\n"
        "add sp, sp, 112; ret x3\n"
        ".type make_fiber, %function; make_fiber:\n"
        "sub x0, x0, 112; adr x2, 1f; stp x2, x1, [x0, 88]; ret\n"
        "1: bl leave_fiber; brk 0\n"
        ".type fiber_entry, %function; fiber_entry:\n"
        "blr x19; brk 0\n"
        ".popsection");
#else
enum { SAVED_WORDS = 7, RESUME_AT = 6 };
__asm__(".pushsection .text; .p2align 4\n"
        ".type switch_fiber, @function; switch_fiber:\n"
        "push %rbp; push %r12; push %r13; push %r14; push %r15; push %rbx\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %rbx; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; ret\n"
        ".p2align 4; .type make_fiber, @function; make_fiber:\n"
        "lea -64(%rdi), %rax; mov %rsi, 48(%rax); lea 1f(%rip), %rcx; mov %rcx, 56(%rax); ret\n"
        "1: call leave_fiber; hlt\n"
        ".p2align 4; .type fiber_entry, @function; fiber_entry:\n"
        "call *%rbx; hlt\n"
        ".popsection");
#endif

static void *scheduler, *fiber;

__attribute__((used, noinline)) static void leave_fiber(void)
{
    switch_fiber(&fiber, scheduler);
    abort();
}

FRAME void on_fiber(void)
{
    visit(1);
    switch_fiber(&fiber, scheduler);
    visit(2);
}

FRAME void fibers(void)
{
    enum { WORDS = 4096 };
    static void *stacks[2][WORDS] __attribute__((aligned(16)));
    switch_fiber(&scheduler, make_fiber(stacks[0] + WORDS - 2, on_fiber));
    switch_fiber(&scheduler, fiber);

    void **saved = stacks[1] + WORDS - 2 - SAVED_WORDS;
    saved[0] = on_fiber;
    saved[RESUME_AT] = fiber_entry;
    switch_fiber(&scheduler, saved);
}

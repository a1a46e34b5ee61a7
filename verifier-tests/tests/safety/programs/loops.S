/* Loops whose CFI, or whose stack, would lead a walk astray. */
#include "asm.h"

/* Each loop ends in a call that never runs, so that a forged return address can follow it. */
#ifdef __aarch64__
#define SP sp
#define FP x29
#define RA x30
#define LOOP 1: subs x0, x0, 1; b.ne 1b; br x3; blr x3
#else
#define SP rsp
#define FP rbp
#define RA rip
#define LOOP 1: dec %rdi; jnz 1b; jmp *%rcx; call *%rcx
#endif
#define DW_OP_skip 0x2f

/* run_on(turns, stack, loop) jumps to the loop with both the stack and frame pointer at `stack`. */
BEGIN(run_on)
#ifdef __aarch64__
    mov x9, sp; mov x10, x29; adr x3, 1f
    mov sp, x1; mov x29, x1; br x2
1:  mov sp, x9; mov x29, x10
#else
    mov %rsp, %r10; mov %rbp, %r11; lea 1f(%rip), %rcx
    mov %rsi, %rsp; mov %rsi, %rbp; jmp *%rdx
1:  mov %r10, %rsp; mov %r11, %rbp
#endif
    ret
END(run_on)

BEGIN(loop_by_sp)
    .cfi_def_cfa SP, 16; .cfi_offset RA, -8
    LOOP
END(loop_by_sp)

BEGIN(loop_by_fp)
    .cfi_def_cfa FP, 16; .cfi_offset RA, -8; .cfi_offset FP, -16
    LOOP
END(loop_by_fp)

/* A signal frame may lead to any stack, so also to its own. */
BEGIN(loop_signal)
    .cfi_signal_frame
    .cfi_escape DW_CFA_def_cfa_expression, 3, DW_OP_breg_sp, 0, DW_OP_deref
    .cfi_offset RA, 8
    LOOP
END(loop_signal)

/* Its caller is itself, on the same stack. */
BEGIN(loop_standing)
    .cfi_def_cfa SP, 0; .cfi_offset RA, 8
    LOOP
END(loop_standing)

/* Its caller is itself, a little further up, and no memory is read to learn that. */
BEGIN(loop_creeping)
    .cfi_def_cfa SP, 16; .cfi_register RA, FP; .cfi_same_value FP
#ifdef __aarch64__
    adr x29, 1f + 16
#else
    lea 1f + 9(%rip), %rbp
#endif
    LOOP
END(loop_creeping)

BEGIN(loop_endless)
    .cfi_escape DW_CFA_def_cfa_expression, 3, DW_OP_skip, 0xfd, 0xff
    .cfi_offset RA, -8
    LOOP
END(loop_endless)

    .data
    .balign 65536
    .globl loop_in_data; .type loop_in_data, @function
loop_in_data:
    LOOP
    .size loop_in_data, . - loop_in_data
    .balign 65536

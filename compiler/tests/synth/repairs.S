/* Wrong CFI of the kinds that only the analysis of a whole function finds. */
#ifdef __aarch64__
#define PUSH stp x29, x30, [sp, -16]!
#define POP ldp x29, x30, [sp], 16
#define FRAME .cfi_def_cfa_offset 16; .cfi_offset x29, -16; .cfi_offset x30, -8
#define NO_FRAME .cfi_def_cfa_offset 0; .cfi_restore x29; .cfi_restore x30
#define GROW sub sp, sp, 16
#define SHRINK add sp, sp, 16
#define CALL bl
#define JUMP b
#define WORK add x0, x0, 1
#else
#define PUSH push %rbx
#define POP pop %rbx
#define FRAME .cfi_def_cfa_offset 16; .cfi_offset rbx, -16
#define NO_FRAME .cfi_def_cfa_offset 8; .cfi_restore rbx
#define GROW sub $16, %rsp
#define SHRINK add $16, %rsp
#define CALL call
#define JUMP jmp
#define WORK inc %rax
#endif

    .text
    .globl _start
_start:
    .cfi_startproc
    PUSH
    FRAME
    CALL misses_push
    JUMP cold_part
back:
    POP
    NO_FRAME
    ret
    .cfi_endproc

/* This FDE starts inside a frame, and rightly so. */
cold_part:
    .cfi_startproc
    FRAME
    CALL misses_push
    JUMP back
    .cfi_endproc

misses_push:
    .cfi_startproc
    PUSH
    FRAME
    GROW
in_misses_push:
    WORK
    SHRINK
    POP
    NO_FRAME
    ret
    .cfi_endproc

early_frame:
    .cfi_startproc
    FRAME
    WORK
before_early_frame:
    PUSH
    CALL misses_push
    POP
    NO_FRAME
    ret
    .cfi_endproc

holds_helper:
    .cfi_startproc
    WORK
    ret
    PUSH
in_helper:
    WORK
    POP
    ret
    .cfi_endproc

    .section .note.GNU-stack, "", %progbits

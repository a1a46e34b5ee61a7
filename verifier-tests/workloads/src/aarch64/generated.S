/* Position-independent code for generated.c to copy. Each takes a number, a function and a word. */
#include "asm.h"

#define CODE(name) .globl name, name##_end; name:

    .section .rodata
    .p2align 2
CODE(trampoline)
    str x30, [sp, -16]!
    blr x1
    ldr x30, [sp], 16
    ret
trampoline_end:

CODE(bare_leaf)
1:  subs x0, x0, 1
    b.ne 1b
    ret
bare_leaf_end:

CODE(endless_leaf)
    stp x19, x30, [sp, -32]!
    mov x30, 0
1:  add x19, x19, 1
    b 1b
endless_leaf_end:

/* These two return from their calls to the same address, and differ only far from there. */
CODE(small_frame)
    sub sp, sp, 16
    str x30, [sp]
    nop
    blr x1
    .rept 80
    nop
    .endr
    ldr x30, [sp]
    add sp, sp, 16
    ret
small_frame_end:

CODE(large_frame)
    sub sp, sp, 64
    str x30, [sp, 48]
    str x2, [sp]
    blr x1
    .rept 80
    nop
    .endr
    ldr x30, [sp, 48]
    add sp, sp, 64
    ret
large_frame_end:

CODE(framed)
    stp x29, x30, [sp, -16]!
    mov x29, sp
    blr x1
    mov sp, x29
    ldp x29, x30, [sp], 16
    ret
framed_end:

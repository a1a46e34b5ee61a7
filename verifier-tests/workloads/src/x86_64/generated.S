/* Position-independent code for generated.c to copy. Each takes a number, a function and a word. */
#include "asm.h"

#define CODE(name) .globl name, name##_end; name:

    .section .rodata
CODE(trampoline)
    push %rax
    call *%rsi
    pop %rcx
    ret
trampoline_end:

CODE(bare_leaf)
1:  dec %rdi
    jnz 1b
    ret
bare_leaf_end:

CODE(endless_leaf)
    push %rbx
    sub $32, %rsp
1:  inc %rbx
    jmp 1b
endless_leaf_end:

/* These two return from their calls to the same address, and differ only far from there. */
CODE(small_frame)
    sub $8, %rsp
    .fill 5, 1, 0x90
    call *%rsi
    .fill 300, 1, 0x90
    add $8, %rsp
    ret
small_frame_end:

CODE(large_frame)
    sub $56, %rsp
    mov %rdx, 8(%rsp)
    call *%rsi
    .fill 300, 1, 0x90
    add $56, %rsp
    ret
large_frame_end:

CODE(framed)
    push %rbp
    mov %rsp, %rbp
    call *%rsi
    leave
    ret
framed_end:

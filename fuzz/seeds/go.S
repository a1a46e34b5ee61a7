/* The smallest file that parses as a Go binary: two functions, an inlined call, and the module data.
 * OLD asks for the format of Go 1.18. DEEP, on x86-64, has each byte inlined in the one before. */
#ifdef __aarch64__
#define QUANTUM 4
#else
#define QUANTUM 1
#endif
#ifdef DEEP
#define MORE_CODE 1024
#else
#define MORE_CODE 0
#endif

/* A _func: its name and flags, three pcdata and four funcdata. */
.macro function entry, name, flags
    .long \entry - text, \name - names, 0, 0
    .long heights - values, files - values, lines - values, 3, 0
#ifndef OLD
    .long 1
#endif
    .byte 0, \flags, 0, 4
    .long 0, 0, inlines - values
    .long -1, -1, -1, 0
.endm

    .text
    .globl _start
_start:
text:
.rept 2
#ifdef __aarch64__
    str x30, [sp, #-32]!
    stur x29, [sp, #-8]
    sub x29, sp, #8
    bl text
    ldp x29, x30, [sp, #-8]
    add sp, sp, #32
    ret
#else
    sub $24, %rsp
    mov %rbp, 16(%rsp)
    call text
    mov 16(%rsp), %rbp
    add $24, %rsp
    ret
#endif
    .balign 32
.endr
    .fill MORE_CODE

    .section .gopclntab, "aw"
    .balign 8
header:
#ifdef OLD
    .long 0xfffffff0
#else
    .long 0xfffffff1
#endif
    .byte 0, 0, QUANTUM, 8
    .quad 2, 1, text
    .quad names - header, units - header, paths - header, values - header, index - header
names:
main: .asciz "main.main"
inlined: .asciz "main.inlined"
switches: .asciz "runtime.systemstack"
units: .long 0
paths: .asciz "main.go"
values: .byte 0
heights: .byte 2, 4 / QUANTUM, 48, 20 / QUANTUM, 47, 8 / QUANTUM, 0
files: .byte 2, 32 / QUANTUM, 0
lines: .byte 8, 8 / QUANTUM, 6, 24 / QUANTUM, 0
#ifdef DEEP
inlines: .fill MORE_CODE, 2, 0x0102
    .byte 0
#else
inlines: .byte 0, 8 / QUANTUM, 2, 8 / QUANTUM, 1, 16 / QUANTUM, 0
#endif
index: .long 0, first - index, 32, second - index, 64 + MORE_CODE, 0
first: function text, main, 0
second: function (text+32), switches, 6
tree:
#ifdef OLD
    .long 0, 0, 0, inlined - names, 4
#else
    .long 0, inlined - names, 4, 1
#endif
.rept MORE_CODE
    .long 0, inlined - names, (. - tree) / 16 - 1, 1
.endr

    .section .noptrdata, "aw"
    .balign 8
    .quad header, names
    .fill 20, 8
    .quad text
    .fill 15, 8
    .quad tree, 0, tree

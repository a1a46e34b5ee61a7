/* Megabytes of functions with no CFI, so that their binary is analysed on demand. */
#include "asm.h"

    .text
    .rept 16384
    .p2align 7
#ifdef __aarch64__
    stp x29, x30, [sp, -32]!
    blr x0
    ldp x29, x30, [sp], 32
#else
    sub $24, %rsp
    call *%rdi
    add $24, %rsp
#endif
    ret
    .endr

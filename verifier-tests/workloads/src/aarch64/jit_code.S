/* Position-independent code for jit.c to copy: frame records, no CFI. */
#include "asm.h"

#ifdef __ARM_FEATURE_PAC_DEFAULT
#define ENTER paciasp; stp x29, x30, [sp, -16]!; mov x29, sp
#define LEAVE mov sp, x29; ldp x29, x30, [sp], 16; autiasp
#else
#define ENTER stp x29, x30, [sp, -16]!; mov x29, sp
#define LEAVE mov sp, x29; ldp x29, x30, [sp], 16
#endif

    .section .rodata
    .balign 4
    .globl code_outer, code_inner, code_end
code_outer:
    ENTER
    sub sp, sp, 64
    bl 1f
    LEAVE
    ret

code_inner:
1:  ENTER
    sub sp, sp, 32
    cbz x1, 2f
    blr x1
    LEAVE
    ret
2:  subs x0, x0, 1
    b.ne 2b
    LEAVE
    ret
code_end:

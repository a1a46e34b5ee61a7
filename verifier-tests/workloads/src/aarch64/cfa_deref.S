/* inner() for chain.c: CFA = *(sp + 24) + 16. */
#include "asm.h"

BEGIN(inner)
    SIGN
    SAVE(x19, x30)
    mov x9, sp
    .cfi_def_cfa_register x9
    sub x10, sp, 200
    and sp, x10, -64
    str x9, [sp, 24]
    .cfi_escape DW_CFA_def_cfa_expression, 5, DW_OP_breg_sp, 24, DW_OP_deref, DW_OP_plus_uconst, 16
    bl burn
    ldr x9, [sp, 24]
    mov sp, x9
    .cfi_def_cfa sp, 16
    RESTORE(x19, x30)
    AUTHENTICATE
    ret
END(inner)

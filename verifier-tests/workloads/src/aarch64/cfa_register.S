/* inner() for chain.c: its CFA is based on BASE, a callee-saved register that
 * the next frame saves and overwrites. */
#include "asm.h"

BEGIN(inner)
    SIGN
    SAVE(BASE, x30)
    mov BASE, sp
    .cfi_def_cfa_register BASE
    sub x9, sp, 200
    and sp, x9, -64
    bl clobber
    mov sp, BASE
    .cfi_def_cfa_register sp
    RESTORE(BASE, x30)
    AUTHENTICATE
    ret
END(inner)

BEGIN(clobber)
    SIGN
    SAVE(BASE, x30)
    mov BASE, -1
    bl burn
    RESTORE(BASE, x30)
    AUTHENTICATE
    ret
END(clobber)

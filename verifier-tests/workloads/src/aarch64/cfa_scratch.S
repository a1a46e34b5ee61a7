/* spin() for chain.c: its CFA is based on the scratch register x11. */
#include "asm.h"

BEGIN(spin)
    mov x11, sp
    .cfi_def_cfa_register x11
    sub x9, sp, 200
    and sp, x9, -64
1:  subs x0, x0, 1
    b.ne 1b
    mov sp, x11
    .cfi_def_cfa_register sp
    ret
END(spin)

/* spin() for chain.c: no frame at all, the return address is in x15 and x30 is overwritten. */
#include "asm.h"

BEGIN(spin)
    SIGN
    mov x15, x30
    .cfi_register x30, x15
    mov x30, 0
1:  subs x0, x0, 1
    b.ne 1b
    mov x30, x15
    .cfi_restore x30
    AUTHENTICATE
    ret
END(spin)

/* spin() for chain.c: half the turns after each of two nested state restores. Whether the return
 * address is signed is part of the state. */
#include "asm.h"

BEGIN(spin)
    SIGN
    SAVE(x19, x30)
    lsr x19, x0, 1
    mov x30, 0
    .cfi_remember_state
    sub sp, sp, 48
    .cfi_adjust_cfa_offset 48
    cbnz x19, 1f
    .cfi_remember_state
    add sp, sp, 48
    .cfi_adjust_cfa_offset -48
    RESTORE(x19, x30)
    AUTHENTICATE
    ret
    .cfi_restore_state
1:  sub x0, x0, 1
    cmp x0, x19
    b.ne 1b
    add sp, sp, 48
    .cfi_restore_state
2:  subs x0, x0, 1
    b.ne 2b
    RESTORE(x19, x30)
    AUTHENTICATE
    ret
END(spin)

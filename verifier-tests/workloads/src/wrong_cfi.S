/* spin(), with CFI that misses a part of its frame. Where that CFI looks for the return address is a
 * plausible one, after an indirect call. */
#include "asm.h"

#ifdef __aarch64__
BEGIN(spin)
    SAVE(x29, x30)
    adr x9, decoy
    stp x9, x9, [sp, -16]!
1:  subs x0, x0, 1
    b.ne 1b
    add sp, sp, 16
    RESTORE(x29, x30)
    ret
END(spin)

BEGIN(never_called)
    SAVE(x29, x30)
    blr x0
decoy:
    RESTORE(x29, x30)
    ret
END(never_called)
#else
BEGIN(spin)
    SAVE(rbx)
    lea decoy(%rip), %rax
    push %rax
    push %rax
1:  dec %rdi
    jnz 1b
    add $16, %rsp
    RESTORE(rbx)
    ret
END(spin)

BEGIN(never_called)
    SAVE(rbx)
    call *%rdi
decoy:
    RESTORE(rbx)
    ret
END(never_called)
#endif

/* inner() for chain.c: it puts a tag in the top byte of TAGGED, which is sp or x29, as a memory
 * tagging allocator of stacks would. The hardware ignores that byte. */
#include <sys/syscall.h>

#include "asm.h"

#define PR_SET_TAGGED_ADDR_CTRL 55

BEGIN(inner)
    SIGN
    SAVE(x29, x30)
    mov x29, sp
    .cfi_def_cfa_register x29
    sub sp, sp, 64
    /* System calls are to accept tagged pointers. */
    mov x9, x0
    mov x0, PR_SET_TAGGED_ADDR_CTRL
    mov x1, 1
    mov x2, 0
    mov x3, 0
    mov x4, 0
    mov x8, SYS_prctl
    svc 0
    mov x0, x9
    mov x9, TAGGED
    orr TAGGED, x9, 0x3c << 56
    bl burn
    and sp, x29, (1 << 56) - 1
    .cfi_def_cfa_register sp
    RESTORE(x29, x30)
    AUTHENTICATE
    ret
END(inner)

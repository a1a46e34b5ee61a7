/* Awkward places to be interrupted by a signal; see trap.c. */
#include "asm.h"

/* Never called: owns the byte before trap_at_entry, with a different frame. */
BEGIN(neighbour)
    sub sp, sp, 112
    .cfi_adjust_cfa_offset 112
    SAVE(x19, x30)
    brk 0
END(neighbour)

/* Its return address is only in the x30 of the signal frame. */
BEGIN(trap_at_entry)
    udf 0
    ret
END(trap_at_entry)

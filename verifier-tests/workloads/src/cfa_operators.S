/* inner() for chain.c: its CFA and its callee's need every operator of the bytecode. Each
 * line adds 0 only if its operators are right, and starts from memory so that it can't be folded. */
#include "asm.h"

#define SEVEN DW_OP_breg_sp, 0, DW_OP_deref
#define MINUS_SEVEN SEVEN, 0x1f
#define LIT(n) (0x30 + (n))
#define IS(n) 0x09, ((n) & 0xff), 0x1c, DW_OP_plus

/* A frame of 16 bytes: a 7 and the return address. */
#ifdef __aarch64__
#define ENTER SIGN; mov x9, 7; stp x9, x30, [sp, -16]!; .cfi_offset x30, -8
#define CALL bl
#define LEAVE ldp x9, x30, [sp], 16; .cfi_def_cfa sp, 0; .cfi_restore x30; AUTHENTICATE
#else
#define ENTER push $7
#define CALL call
#define LEAVE pop %rax; .cfi_def_cfa rsp, 8
#endif

BEGIN(inner)
    ENTER
    .cfi_escape DW_CFA_def_cfa_expression, 76, DW_OP_breg_sp, 16
    .cfi_escape MINUS_SEVEN, LIT(2), 0x1b, IS(-3)                    /* div */
    .cfi_escape SEVEN, LIT(4), 0x1d, LIT(5), DW_OP_mul, IS(15)       /* mod, mul */
    .cfi_escape SEVEN, LIT(13), 0x1a, LIT(8), 0x21, LIT(6), 0x27, IS(11) /* and, or, xor */
    .cfi_escape SEVEN, LIT(3), 0x24, LIT(2), 0x25, IS(14)            /* shl, shr */
    .cfi_escape MINUS_SEVEN, LIT(1), 0x26, IS(-4)                    /* shra */
    .cfi_escape MINUS_SEVEN, LIT(0), 0x2d, IS(1)                     /* lt */
    .cfi_escape SEVEN, LIT(7), 0x29, IS(1)                           /* eq */
    CALL shuffles
    LEAVE
    ret
END(inner)

BEGIN(shuffles)
    ENTER
    .cfi_escape DW_CFA_def_cfa_expression, 55, DW_OP_breg_sp, 16
    .cfi_escape DW_OP_breg_sp, 0, 0x94, 1, 0x12, DW_OP_mul, IS(49)  /* deref_size, dup */
    .cfi_escape SEVEN, LIT(1), LIT(3), 0x17, 0x16, 0x1c, 0x1c, IS(9) /* rot, swap: 3 - (1 - 7) */
    /* A loop adds 2 seven times: swap, plus 2, swap, less 1, dup, bra; then drop. */
    .cfi_escape LIT(0), SEVEN, 0x16, DW_OP_plus_uconst, 2, 0x16, LIT(1), 0x1c, 0x12, 0x28, 0xf6, 0xff
    .cfi_escape 0x13, IS(14)
    .cfi_escape SEVEN, LIT(2), 0x14, 0x1c, DW_OP_plus, IS(2)         /* over: 7 + (2 - 7) */
    CALL burn
    LEAVE
    ret
END(shuffles)

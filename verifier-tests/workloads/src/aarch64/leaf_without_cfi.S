/* spin() for chain.c: a frameless leaf whose author wrote no CFI. */
#include "asm.h"

    .text
    .globl spin
    .type spin, @function
spin:
1:  subs x0, x0, 1
    b.ne 1b
    ret
    .size spin, . - spin

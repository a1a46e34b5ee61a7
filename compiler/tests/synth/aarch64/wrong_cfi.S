/* One function for each kind of fault, and one that has none. */
    .text
    .globl _start
_start:
    .cfi_startproc
    .cfi_undefined x30
    brk #0
    .cfi_endproc

.macro function name, height, link
\name:
    .cfi_startproc
    stp x29, x30, [sp, #-32]!
    .cfi_def_cfa_offset \height
    .cfi_offset x29, -32
    .ifnb \link
    .cfi_offset x30, \link
    .endif
    blr x0
    ldp x29, x30, [sp], #32
    .cfi_def_cfa_offset 0
    .cfi_restore x29
    .cfi_restore x30
    ret
    .cfi_endproc
.endm

function right, 32, -24
function wrong_height, 16, -24
function wrong_slot, 32, -32
function unsaved_link, 32

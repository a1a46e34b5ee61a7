/* Control flow that isn't calls and returns. `expect` is as in without_cfi.S. */
.macro expect rule
"expect \@ \rule":
.endm
.macro function name
    .p2align 2
    .type \name, %function
\name:
.endm

    .text
    .globl _start
function _start
    bl retpoline
    bl reads_its_pc
    bl computed_jump
    bl interpreter
    bl make_fiber
    brk 0

function retpoline
    mov x9, x30
    expect "sp_0 in_x9"
    bl 2f
1:  b 1b
2:  expect "sp_0 in_x9"
    mov x30, x9
    ret

function reads_its_pc
    mov x9, x30
    bl 1f
1:  expect "sp_0 in_x9"
    mov x0, x30
    mov x30, x9
    expect "sp_0 in_x30"
    ret

function computed_jump
    str x19, [sp, #-16]!
    adr x19, 1f
    add x19, x19, x0, lsl 2
    cbz x1, 2f
    br x19
1:  expect "sp_16 in_x30 x19_16"
    add x0, x0, 1
2:  ldr x19, [sp], #16
    ret
    expect "sp_16 in_x30 x19_16"
    ldr x19, [sp], #16
    expect "sp_0 in_x30"
    ret
function after_computed_jump
    expect "sp_0 in_x30"
    ret

function interpreter
    str x30, [sp, #-16]!
    cbz x1, 1f
    br x2
    expect "sp_16 at_16"
    ldr x2, [x0], #8
    br x2
1:  ldr x30, [sp], #16
    ret

/* As in Boost.Context, the fiber's first function returns to a label. */
function make_fiber
    sub x0, x0, 176
    adr x1, 1f
    expect "sp_0 in_x30"
    str x1, [x0, 152]
    expect expression
    ret
1:  expect outermost
    mov x0, 0
    bl make_described_fiber
    brk 0

function make_described_fiber
    .cfi_startproc
    adrp x2, fiber_entry
    add x2, x2, :lo12:fiber_entry
    adr x3, noreturn_callback
    stp x2, x3, [x0]
    ret
    .cfi_endproc

    nop
function fiber_entry
    mov x0, x20
    expect outermost
    blr x19
    brk 0

function noreturn_callback
    str x30, [sp, #-16]!
    expect "sp_16 at_16"
    blr x0
    brk 0

/* Nothing takes the address of this landing pad. */
    mov x0, x19
    expect gap
    bl make_described_fiber
    brk 0

/* GHC's code has its own stack in x20. */
function haskell
    expect gap
    ldr x0, [x20, 8]
    stp x29, x30, [sp, #-16]!
    expect gap
    bl make_described_fiber
    ldp x29, x30, [sp], #16
    ldr x17, [x20]
    br x17

function undescribed_push
    .cfi_startproc
    str x19, [sp, #-16]!
    expect "sp_16 in_x30 x19_16"
    ldr x19, [sp], #16
    expect "sp_0 in_x30"
    ret
    .cfi_endproc

function undescribed_switch
    .cfi_startproc
    str x30, [sp, #-16]!
    expect "sp_16 at_16"
    mov sp, x1
    expect withdrawn
    ldr x30, [sp], #16
    ret
    .cfi_endproc

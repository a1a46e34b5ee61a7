// One function for each shape of CFI that aarch64 has.
.arch armv8.3-a+sve
.macro function name
    .p2align 4
    .globl \name
\name:
    .cfi_startproc
.endm

function start
    .cfi_undefined x30
    bl signed_a
    .cfi_endproc

function leaf
    sub sp, sp, 32
    .cfi_def_cfa_offset 32
    add sp, sp, 32
    .cfi_def_cfa_offset 0
    ret
    .cfi_endproc

function signed_a
    paciasp
    .cfi_negate_ra_state
    stp x29, x30, [sp, -48]!
    .cfi_def_cfa_offset 48
    .cfi_offset x29, -48
    .cfi_offset x30, -40
    stp x21, x22, [sp, 32]
    .cfi_offset x21, -16
    .cfi_offset x22, -8
    bl leaf
    ldp x29, x30, [sp], 48
    .cfi_restore x29
    .cfi_restore x30
    .cfi_restore x21
    .cfi_restore x22
    .cfi_def_cfa_offset 0
    autiasp
    .cfi_negate_ra_state
    ret
    .cfi_endproc

// As LLVM lays a frame out.
function signed_b
    .cfi_b_key_frame
    .cfi_personality 0x1b, start
    pacibsp
    .cfi_negate_ra_state
    stp x29, x30, [sp, -48]!
    .cfi_def_cfa_offset 48
    .cfi_offset x29, -48
    .cfi_offset x30, -40
    str x21, [sp, 16]
    stp x20, x19, [sp, 32]
    mov x29, sp
    .cfi_def_cfa x29, 48
    .cfi_offset x19, -8
    .cfi_offset x20, -16
    .cfi_offset x21, -32
    bl leaf
    .cfi_endproc

function huge
    sub sp, sp, 0x200, lsl 12
    .cfi_def_cfa_offset 0x200000
    stp x29, x30, [sp]
    .cfi_offset x29, -0x200000
    .cfi_offset x30, -0x1ffff8
    bl leaf
    .cfi_endproc

function by_x19
    stp x19, x30, [sp, -16]!
    .cfi_def_cfa_offset 16
    .cfi_offset x19, -16
    .cfi_offset x30, -8
    mov x19, sp
    .cfi_def_cfa_register x19
    bl leaf
    .cfi_endproc

function scalable
    stp x29, x30, [sp, -16]!
    .cfi_def_cfa_offset 16
    .cfi_offset x29, -16
    .cfi_offset x30, -8
    addvl sp, sp, -2
    // sp + 16 * vg + 16
    .cfi_escape 0x0f, 10, 0x8f, 0, 0x92, 46, 0, 0x40, 0x1e, 0x23, 16, 0x22
    bl leaf
    .cfi_endproc

function returns_by_x15
    .cfi_return_column x15
    bl leaf
    ret x15
    .cfi_endproc

/* Code with no CFI. `expect RULE` gives the rule that the next instruction must get, with and
 * without symbols: a CFA such as sp_16, the return address such as in_x30 or at_8, then any
 * register that is saved, such as x29_16. */
    .arch armv8.3-a+sve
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
    expect outermost
    bl with_cfi
    bl spawn
    bl lends_a_size_and_a_pointer
    bl loses_link
    bl keeps_link_in_scratch
    expect outermost
    bl ends_in_noreturn

function lends_a_size_and_a_pointer
    stp x29, x30, [sp, #-48]!
    mov x29, sp
    str x19, [sp, #16]
    mov x0, #64
    stp x0, x29, [sp, #24]
    add x0, sp, #24
    bl with_cfi
    ldp x0, x19, [sp, #24]
    sub sp, sp, x0
    expect "x29_48 at_40 x19_32 x29_48"
    mov sp, x29
    ldr x19, [sp, #16]
    ldp x29, x30, [sp], #48
    ret

function with_cfi
    .cfi_startproc
    stp x29, x30, [sp, #-32]!
    .cfi_def_cfa_offset 32
    .cfi_offset x29, -32
    .cfi_offset x30, -24
    bl only_called_from_cfi
    b .Lerratum_veneer
.Lafter_erratum:
    bl .Lfar_veneer
    ldp x29, x30, [sp], #32
    .cfi_restore x29
    .cfi_restore x30
    .cfi_def_cfa_offset 0
    ret
    .cfi_endproc

.Lerratum_veneer:
    expect "sp_32 at_24 x29_32"
    ldr x1, [x0]
    expect "sp_32 at_24 x29_32"
    b .Lafter_erratum

.Lfar_veneer:
    expect "sp_0 in_x30"
    ldr x16, 1f
0:  adr x17, 0b
    add x16, x16, x17
    expect "sp_0 in_x30"
    br x16
1:  .xword with_cfi - 0b

function only_called_from_cfi
    expect "sp_0 in_x30"
    eor x1, x1, x0
    br x1

function signed_frame
    expect "sp_0 in_x30"
    cbz x0, 1f
    paciasp
    expect "sp_0 in_x30"
    stp x29, x30, [sp, #-48]!
    expect "sp_48 at_40 x29_48"
    mov x29, sp
    stp x19, x20, [sp, #16]
    mov x19, x0
    expect "sp_48 at_40 x19_32 x20_24 x29_48"
    blr x1
    ldp x19, x20, [sp, #16]
    ldp x29, x30, [sp], #48
    expect "sp_0 in_x30"
    retaa
1:  expect "sp_0 in_x30"
    b with_cfi

function grows_at_run_time
    stp x29, x30, [sp, #-16]!
    mov x29, sp
    sub sp, sp, x0
    expect "x29_16 at_8 x29_16"
    blr x1
    mov sp, x29
    expect "sp_16 at_8 x29_16"
    ldp x29, x30, [sp], #16
    ret

function probes_a_large_frame
    mov x12, #0x40000
    movk x12, #0x10
    sub sp, sp, #0x10
    sub x12, sp, x12
    add x12, x12, #0x10
1:  sub sp, sp, #0x10, lsl #12
    expect "x12_262160 in_x30"
    str xzr, [sp, #1024]
    cmp sp, x12
    b.ne 1b
    expect "sp_262160 in_x30"
    ldr x12, 2f
    add sp, sp, x12
    expect "sp_0 in_x30"
    ret
2:  .xword 0x40010

function holds_vectors
    addvl sp, sp, #-2
    expect expression
    str x30, [sp, #-16]!
    blr x0
    ldr x30, [sp], #16
    addvl sp, sp, #2
    expect "sp_0 in_x30"
    ret

/* Tables as gcc makes them, and as clang does. */
function switches
    str x30, [sp, #-16]!
    cmp w0, #1
    b.hi .Lother
    adrp x1, .Lbytes
    add x1, x1, :lo12:.Lbytes
    ldrb w0, [x1, w0, uxtw]
    adr x1, .Lorigin
    add x0, x1, w0, sxtb #2
    br x0
.Lbehind:
    expect "sp_16 at_16"
    b .Lother
.Lorigin:
    expect "sp_16 at_16"
    adrp x9, .Lwords
    add x9, x9, :lo12:.Lwords
    adr x10, .Lcase
    ldrsw x11, [x9, x2, lsl #2]
    add x10, x10, x11
    br x10
.Lcase:
    expect "sp_16 at_16"
    blr x3
.Lother:
    ldr x30, [sp], #16
    ret
    .pushsection .rodata
.Lbytes: .byte (.Lbehind - .Lorigin) / 4, 0
    .p2align 2
.Lwords: .word 0, 0x7fffffff
    .popsection

/* Only the use of the link register shows that the call doesn't return. */
function ends_in_noreturn
    stp x29, x30, [sp, #-32]!
    expect "sp_32 at_24 x29_32"
    blr x0
function follows_noreturn
    expect "sp_0 in_x30"
    stp x29, x30, [sp, #-16]!
    expect "sp_16 at_8 x29_16"
    blr x0
    brk #1

/* Landing pads, which are entered with a live frame. */
    expect gap
    mov x19, x0
    bl with_cfi
    expect gap
    ldp x29, x30, [sp], #16
    ret

function loses_link
    adr x30, 1f
1:  expect gap
    str x30, [x0]
    expect gap
    ret

function keeps_link_in_scratch
    mov x15, x30
    bl signed_frame
    expect "sp_0 in_x15"
    mov x30, x15
    ret

function spawn
    mov x8, #220
    svc #0
    expect expression
    cbz x0, 1f
    expect "sp_0 in_x30"
    ret
1:  expect outermost
    blr x10
    mov x8, #93
    svc #0

function forks
    mov x1, sp
    mov x8, #220
    svc #0
    expect "sp_0 in_x30"
    ret

    expect signal
    nop
function restorer
    expect signal
    mov x8, #139
    svc #0
    expect signal
    nop

/* CFI as LLVM 14 writes it, and a shared epilogue. */
function synchronous
    .cfi_startproc
    cbz x0, 1f
    sub sp, sp, #48
    expect "sp_48 in_x30"
    stp x29, x30, [sp, #32]
    add x29, sp, #32
    expect "sp_48 at_8 x29_16"
    mov x2, x0
    .cfi_def_cfa x29, 16
    .cfi_offset x30, -8
    .cfi_offset x29, -16
    expect "x29_16 at_8 x29_16"
    blr x1
    cbnz x1, 2f
    ldp x29, x30, [sp, #32]
    expect "sp_48 at_8 x29_16"
    add sp, sp, #48
1:  expect "sp_0 in_x30"
    ret
2:  b outlined
    .cfi_endproc

function outlined
    .cfi_startproc
    expect "sp_48 at_8 x29_16"
    ldp x29, x30, [sp, #32]
    add sp, sp, #48
    expect "sp_0 in_x30"
    ret
    .cfi_endproc

/* Only an exception reaches what follows the first `ret`. */
function catches
    .cfi_startproc
    sub sp, sp, #32
    stp x30, x19, [sp, #16]
    .cfi_def_cfa_offset 32
    .cfi_offset x19, -8
    .cfi_offset x30, -16
    blr x0
    ldp x30, x19, [sp, #16]
    add sp, sp, #32
    ret
    mov x19, x1
    blr x2
    cbz x19, 1f
    expect "sp_32 at_16 x19_8"
    ldp x30, x19, [sp, #16]
    add sp, sp, #32
    expect "sp_0 in_x30"
    ret
1:  ldp x30, x19, [sp, #16]
    add sp, sp, #32
    expect "sp_0 in_x30"
    b catches_by_tail_call
    .cfi_endproc

function catches_by_tail_call
    .cfi_startproc
    ret
    .cfi_endproc

function described_early
    .cfi_startproc
    .cfi_def_cfa_offset 16
    expect "sp_0 in_x30"
    str q0, [sp, #-16]!
    expect "sp_16 in_x30"
    add sp, sp, #16
    expect "sp_0 in_x30"
    ret
    .cfi_endproc

function cold_part
    .cfi_startproc
    .cfi_def_cfa_offset 16
    .cfi_offset x30, -16
    expect "sp_16 at_16"
    blr x0
    brk #0
    .cfi_endproc

/* This keeps x30 in a buffer, as musl's `sigsetjmp` does. What follows the call is no function. */
function keeps_link_in_buffer
    str x30, [x0]
    blr x1
    expect gap
    mov x0, x19
    ldr x30, [x0]
    b catches_by_tail_call

function lazy_resolver
    .cfi_startproc
    expect "sp_16 at_8"
    bti c
    .cfi_rel_offset x30, 8
    expect "sp_16 at_8"
    sub sp, sp, #208
    .cfi_adjust_cfa_offset 208
    expect "sp_224 at_8"
    blr x0
    add sp, sp, #208
    .cfi_adjust_cfa_offset -208
    ldp x17, x30, [sp], #16
    .cfi_adjust_cfa_offset -16
    expect "sp_0 in_x30"
    br x16
    .cfi_endproc

function returns_by_x15
    .cfi_startproc
    .cfi_return_column x15
    expect "sp_0 in_x30"
    mov x15, x30
    expect "sp_0 in_x15"
    blr x0
    ret x15
    .cfi_endproc

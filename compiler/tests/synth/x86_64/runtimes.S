/* What the assembly of codecs and of language runtimes does. */
#include "expect.h"

    .text
    .globl _start
function _start
    call switch_context
    hlt

/* The old stack pointer stays in rcx while a subroutine runs. */
function realigns
    mov rcx, rsp
    and rsp, -32
    expect rcx_8
    call spares_rcx
realigns_returned_to:
    expect rcx_8
    mov rsp, rcx
    expect rsp_8
    ret
function spares_rcx
    call leaf_with_cfi
    ret

function realigns_in_vain
    call loses_its_stack
    ret
function loses_its_stack
    mov rcx, rsp
    and rsp, -32
    expect gap
    call changes_rcx
    expect gap
    ud2
function changes_rcx
    test edi, edi
    jnz 1f
    ret
1:  call clears_rcx
    ret
function clears_rcx
    xor ecx, ecx
    ret

/* Nothing calls it directly, and its only way out is through a computed jump. */
function only_dispatches
    push rbx
    expect "rsp_16 rbx_16"
    movzx ebx, word ptr [rdi]
    add rbx, rsi
    jmp rbx
    expect "rsp_16 rbx_16"
    inc eax
    pop rbx
    ret

function realigns_and_dispatches
    push r13
    mov r13, rsp
    and rsp, -32
    expect "r13_16 r13_16"
    jmp rdi
    expect "r13_16 r13_16"
    inc eax
    mov rsp, r13
    pop r13
    ret

/* The code after this jump tears down another frame, so it confirms nothing. */
    .p2align 4
    expect gap
    push rbx
    jmp rdi
    pop rbp
    ret

function switch_context
    .irp register, rbp, rbx, r12, r13, r14, r15
    push \register
    .endr
    mov [rdi], rsp
    mov rsp, [rsi]
    .irp register, r15, r14, r13, r12, rbx, rbp
    pop \register
    .endr
    ret

/* A function that calls its argument, at the label `NAME_returned_to`. */
.macro caller name, end:vararg
function \name
    .cfi_startproc
    push rax
    .cfi_def_cfa_offset 16
    call rdi
\name\()_returned_to:
    \end
    .cfi_endproc
.endm
.macro return
    pop rax
    .cfi_def_cfa_offset 8
    ret
.endm
.macro switch_away
    call switch_context
    return
.endm
caller never_returns, ud2
caller switches_away, switch_away
caller on_aligned_stack, return
caller callback, return
caller passed_on, ud2

function make_fibers
    .cfi_startproc
    .irp first, never_returns, switches_away, callback
    lea rax, [rip + \first]
    mov [rdi], rax
    .endr
    lea rax, [rip + passed_on]
    xor eax, eax
    mov [rdi], rax
    .skip 80, 0x90
    and rdi, -16
    lea rax, [rip + on_aligned_stack]
    mov [rdi - 16], rax
    ret
    .cfi_endproc

/* GHC's runtime enters Haskell like this. */
function stg_run
    .cfi_startproc
    sub rsp, 48
    mov rax, rsp
    sub rsp, 0x4000
    .set slot, 0
    .irp register, rbx, rbp, r12, r13, r14, r15
    mov [rax + slot], \register
    .set slot, slot + 8
    .endr
    jmp rdi
    .cfi_endproc

.macro expect_haskell height
    expect "rsp_\height rbx_56 rbp_48 r12_40 r13_32 r14_24 r15_16"
.endm
.macro closures
    .rept 4
    jmp [r13 - 8]
    .p2align 3
    .quad 0xc3, 0xc3
    .skip 200, 0x90
    expect_haskell 16440
    jmp [rbp]
    .endr
.endm
    expect_haskell 16440
    mov rbx, rax
    closures
    expect_haskell 16440
    sub rsp, 8
    push rbx
    push rbx
    expect_haskell 16464
    call leaf_with_cfi
    add rsp, 24
    expect_haskell 16440
    closures
/* How far this call has moved the stack pointer shows only after it. */
    .skip 300, 0x90
    push rbx
    expect gap
    call leaf_with_cfi
    add rsp, 8
    jmp [rbp]
/* This is C with no CFI, which was linked between Haskell's modules. */
    push rbx
    expect gap
    .skip 2000, 0x90
    pop rbx
    ret
    closures

function leaf_with_cfi
    .cfi_startproc
    ret
    .cfi_endproc

    .section .note.GNU-stack, "", @progbits

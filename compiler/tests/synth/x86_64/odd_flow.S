/* Control flow that isn't calls and returns. */
#include "expect.h"
.macro call_label
    call 9f
8:  pause
    lfence
    jmp 8b
9:
.endm

    .text
    .globl _start
function _start
    call retpoline
    call uses_return_thunk
    call reads_its_pc
    call computed_jump
    call interpreter
    call make_fiber
    hlt

function retpoline
    expect rsp_8
    call_label
    expect rsp_16
    mov [rsp], r11
    expect rsp_16
    ret

function uses_return_thunk
    push rbx
    expect "rsp_16 rbx_16"
    pop rbx
    jmp return_thunk
function return_thunk
    call_label
    expect rsp_16
    lea rsp, [rsp + 8]
    expect rsp_8
    ret

function reads_its_pc
    call 1f
1:  expect rsp_16
    pop rax
    expect rsp_8
    ret

function computed_jump
    push rbx
    lea rbx, [rip + 1f]
    add rbx, rdi
    test esi, esi
    jz 2f
    jmp rbx
1:  expect "rsp_16 rbx_16"
    inc eax
2:  pop rbx
    ret
    expect "rsp_16 rbx_16"
    dec eax
    pop rbx
    expect rsp_8
    ret
function after_computed_jump
    expect rsp_8
    ret

function interpreter
    push rbx
    test esi, esi
    jz 1f
    jmp [rdi]
    expect "rsp_16 rbx_16"
    add rdi, 8
    jmp [rdi]
1:  pop rbx
    ret

/* As in Boost.Context, the fiber's first function returns to a label. */
function make_fiber
    lea rax, [rdi - 64]
    lea rcx, [rip + 1f]
    mov [rax + 56], rcx
    lea rcx, [rip + 2f]
    mov [rax + 48], rcx
    expect rsp_8
    ret
1:  push rbp
    .byte 0xff /* jmp rbx */
    expect outermost
    .byte 0xe3
2:  expect outermost
    xor edi, edi
    call make_described_fiber
    hlt

function make_described_fiber
    .cfi_startproc
    lea rax, [rip + fiber_entry]
    mov [rdi], rax
    lea rax, [rip + noreturn_callback]
    mov [rsi], rax
    ret
    .cfi_endproc

function fiber_entry
    mov rdi, r12
    expect outermost
    call r13
    ud2

function noreturn_callback
    push rax
    expect rsp_16
    call rdi
    ud2

/* Nothing takes the address of this landing pad. */
    .p2align 4
    mov rdi, rbx
    expect gap
    call make_described_fiber
    ud2

/* GHC's code has its own stack in rbp, and calls C with the C stack aligned. */
function haskell
    expect gap
    mov rdi, [rbp + 8]
    sub rsp, 8
    expect gap
    call make_described_fiber
    add rsp, 8
    jmp [rbp]
function haskell_tail_call
    expect gap
    mov rbx, rax
    jmp make_described_fiber

/* The tables between GHC's functions may look like code that returns. */
.rept 8
    jmp [r13 - 8]
    .p2align 4
    .fill 128, 1, 0
    .byte 0xc3
.endr
    .p2align 4
    expect gap
    .byte 0xc3
    jmp [r13 - 8]

function undescribed_push
    .cfi_startproc
    push rbx
    expect "rsp_16 rbx_16"
    pop rbx
    expect rsp_8
    ret
    .cfi_endproc

function undescribed_switch
    .cfi_startproc
    push rbx
    mov [rdi], rsp
    expect "rsp_16 rbx_16"
    mov rsp, rsi
    expect withdrawn
    pop rbx
    ret
    .cfi_endproc

/* This is the CFI that gcc writes. */
function described_return_thunk
    .cfi_startproc
    call_label
    .cfi_def_cfa_offset 16
    expect rsp_16
    lea rsp, [rsp + 8]
    expect rsp_8
    ret
    .cfi_endproc

    .section .note.GNU-stack, "", @progbits

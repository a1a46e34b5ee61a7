/* Only the functions named wrong_* have wrong CFI. */
    .intel_syntax noprefix
.macro function name
    .p2align 4
    .type \name, @function
\name:
    .cfi_startproc
.endm

    .text
    .globl _start
function _start
    .cfi_undefined rip
    hlt
    .cfi_endproc

function right_after_noreturn
    test edi, edi
    jz 1f
    push rbx
    .cfi_def_cfa_offset 16
    call rsi
    .cfi_def_cfa_offset 8
1:  ret
    .cfi_endproc

function wrong_height
    sub rsp, 24
    .cfi_def_cfa_offset 24
    add rsp, 24
    .cfi_def_cfa_offset 8
    ret
    .cfi_endproc

function wrong_base
    mov rax, rsp
    and rsp, -32
    mov rsp, rax
    ret
    .cfi_endproc

function wrong_slot
    push rbp
    .cfi_def_cfa_offset 16
    push rbx
    .cfi_def_cfa_offset 24
    .cfi_offset rbx, -16
    add rsp, 16
    .cfi_def_cfa_offset 8
    .cfi_restore rbx
    ret
    .cfi_endproc

    .section .note.GNU-stack, "", @progbits

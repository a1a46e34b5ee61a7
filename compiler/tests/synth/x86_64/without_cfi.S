/* Code with no CFI. */
#include "expect.h"

    .text
    .globl _start
function _start
    expect outermost
    call with_cfi
    call recursive
    call ends_in_noreturn
    expect outermost
    hlt

function with_cfi
    .cfi_startproc
    push rbx
    .cfi_def_cfa_offset 16
    .cfi_offset rbx, -16
    call only_called_from_cfi
    cmp eax, 1
    {disp32} je jumped_to_and_returns
    {disp32} jl jumped_to_and_jumps_back
    {disp32} jg jumped_to_and_loops
    {disp32} jo jumped_to_and_dies
    {disp32} js jumped_to_and_dispatches
back:
    pop rbx
    .cfi_def_cfa_offset 8
    ret
    .cfi_endproc

/* These look like functions, but are entered with a live frame. */
function jumped_to_and_returns
    expect gap
    call leaf
    pop rbx
    ret
function jumped_to_and_jumps_back
    expect gap
    inc eax
    jmp back
function jumped_to_and_loops
    expect gap
1:  pause
    jmp 1b
function jumped_to_and_dies
    expect gap
    call rax
function leaf
    expect rsp_8
    ret
function jumped_to_and_dispatches
    expect gap
    jmp [rbx]

function only_called_from_cfi
    expect rsp_8
    jmp [rdi]

function recursive
    push rbx
    expect "rsp_16 rbx_16"
    sub rsp, 32
    expect "rsp_48 rbx_16"
    dec edi
    {disp32} js recursive.cold
    jz 1f
    call recursive
1:  add rsp, 32
    pop rbx
    expect rsp_8
    jmp leaf

function recursive.cold
    expect "rsp_48 rbx_16"
    call dies
    jmp 1b

function dies
    push rax
    expect rsp_16
    mov eax, 231
    syscall

/* A noreturn call that can't be recognised as one falls into a block at another height. */
function hidden_noreturn
    push rbp
    test edi, edi
    jz 1f
    call leaf
    jmp 2f
1:  push 1
    push 2
    expect "rsp_32 rbp_16"
    call rsi
2:  expect "rsp_16 rbp_16"
    pop rbp
    ret

/* Another falls into a function that has no symbol and no caller. */
function ends_in_noreturn
    push rax
    expect rsp_16
    call rsi
    expect rsp_8
    push r12
    expect "rsp_16 r12_16"
    call leaf
    pop r12
    ret

function switch_with_no_bound
    push rbx
    lea rbx, [rip + 3f]
    call leaf
    movsxd rax, dword ptr [rbx + rax * 4]
    add rax, rbx
    jmp rax
1:  expect "rsp_16 rbx_16"
    inc eax
    pop rbx
    ret
2:  expect "rsp_16 rbx_16"
    pop rbx
    ret
    .section .rodata
3:  .long 1b - 3b, 2b - 3b, leaf - 3b
    .text

function variable_frame
    push rbp
    mov rbp, rsp
    sub rsp, rdi
    expect "rbp_16 rbp_16"
    call leaf
    leave
    expect rsp_8
    ret

function realigns
    mov rax, rsp
    and rsp, -64
    expect rax_8
    push rax
    push rax
    expect expression
    call leaf
    mov rsp, [rsp]
    expect rsp_8
    ret

function probes_the_stack
    lea r11, [rsp - 0x8008]
1:  sub rsp, 0x1000
    expect r11_32784
    or qword ptr [rsp], 0
    cmp rsp, r11
    jne 1b
    expect rsp_32784
    add rsp, 0x8008
    ret

function pushes_in_a_loop
    test edi, edi
    jz 2f
1:  push rax
    expect gap
    dec edi
    jnz 1b
    ud2
2:  ret

function flips_bits_of_a_size
    push 64
    xor qword ptr [rsp], 16
    mov rax, [rsp]
    sub rsp, rax
    expect gap
    add rsp, rax
    pop rax
    ret

function lends_a_size_to_a_callee
    push rbx
    mov rbx, rsp
    push 64
    mov rdi, rsp
    call recursive
    sub rsp, [rsp]
    expect "rbx_16 rbx_16"
    mov rsp, rbx
    pop rbx
    ret

function lends_its_arguments_from_a_realigned_frame
    lea r10, [rsp + 8]
    and rsp, -64
    push [r10 - 8]
    push rbp
    mov rbp, rsp
    push r10
    push r12
    push r10
    push rax
    lea rdi, [rsp + 8]
    call recursive
    mov r12, [rsp + 8]
    expect expression
    add rsp, 16
    pop r12
    pop r10
    pop rbp
    lea rsp, [r10 - 8]
    ret

function reuses_its_red_zone
    mov [rsp - 8], rbx
    cpuid
    mov rbx, [rsp - 8]
    sub rsp, 24
    expect rsp_32
    add rsp, 24
    ret

function stores_a_string_over_a_slot
    push rbx
    mov rdi, rsp
    stosq
    expect rsp_16
    add rsp, 8
    ret

function forks_by_clone3
    sub rsp, 88
    mov rdi, rsp
    mov qword ptr [rsp + 40], 0
    mov esi, 88
    mov eax, 435
    syscall
    test eax, eax
    jnz 1f
    expect rsp_96
    nop
1:  add rsp, 88
    ret

function lets_a_callee_choose_the_stack_of_clone3
    sub rsp, 88
    mov qword ptr [rsp + 40], 0
    mov rdi, rsp
    call recursive
    mov rdi, rsp
    mov eax, 435
    syscall
    test eax, eax
    jnz 1f
    expect outermost
    ud2
1:  add rsp, 88
    ret

function loads_constants_as_for_size
    push 32
    pop rax
    sub rsp, rax
    expect rsp_40
    push 56
    pop rax
    syscall
    test eax, eax
    jnz 1f
    expect outermost
    ud2
1:  add rsp, 32
    ret

function starts_a_thread
    mov eax, 56
    syscall
    expect expression
    test eax, eax
    jz 1f
    expect rsp_8
    ret
1:  expect outermost
    pop rdi
    call rdi
    hlt

    .p2align 4
    expect signal
    nop
    expect signal
    mov rax, 15
    syscall
    expect signal
    nop

    .section .note.GNU-stack, "", @progbits

/* Each true return has a label. Every other 0xc3 is data, or part of another instruction. */
    .text

function_with_a_constant:
    .cfi_startproc
    mov $0xc3c3c3c3, %eax
return_1:
    ret
    .cfi_endproc

function_that_jumps_over_data:
    .cfi_startproc
    jmp return_2
    .byte 0x90, 0xc3, 0xc3
return_2:
    ret
    .cfi_endproc

function_with_data_after_a_last_call:
    .cfi_startproc
    test %edi, %edi
    je 1f
    lea 2f(%rip), %rax
return_3:
    ret
1:  call *%rsi
2:  .byte 0x90, 0xc3
    .cfi_endproc

function_that_calls_over_data:
    .cfi_startproc
    call 1f
    .byte 0xc3, 0xc3
1:  pop %rax
return_4:
    ret
    .cfi_endproc

/* One path returns by a byte of the other's constant, which a breakpoint would change. */
function_that_jumps_into_an_instruction:
    .cfi_startproc
    test %edi, %edi
    je 1f + 1
1:  mov $0xc3, %eax
return_5:
    ret
    .cfi_endproc

function_with_an_unknown_jump_and_data:
    .cfi_startproc
    lea 1f(%rip), %rax
    jmp *%rdi
1:  .byte 0x90, 0xc3
    .cfi_endproc

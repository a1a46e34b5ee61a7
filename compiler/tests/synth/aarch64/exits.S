/* Each true return has a label. Every other word that looks like one is data. */
#define LIKE_RET 0xd65f03c0
    .text

function_with_a_literal:
    .cfi_startproc
    ldr w0, 1f
return_1:
    ret
1:  .word LIKE_RET
    .cfi_endproc

function_that_jumps_over_data:
    .cfi_startproc
    b return_2
    .word LIKE_RET
return_2:
    ret
    .cfi_endproc

function_with_data_after_a_last_call:
    .cfi_startproc
    cbz w0, 1f
    adr x0, 2f
return_3:
    ret
1:  blr x1
2:  .word LIKE_RET
    .cfi_endproc

function_with_a_literal_after_a_last_call:
    .cfi_startproc
    cbz w0, 1f
    ldr w0, 2f
return_4:
    ret
1:  blr x1
2:  .word LIKE_RET
    .cfi_endproc

function_with_an_unknown_jump_and_a_literal:
    .cfi_startproc
    ldr x0, 1f
    br x1
1:  .word LIKE_RET, LIKE_RET
    .cfi_endproc

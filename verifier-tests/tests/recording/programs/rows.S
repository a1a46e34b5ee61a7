/* Code that never runs, and takes a table of about 200 KB. */
#ifdef __aarch64__
#define PUSH sub sp, sp, 16; .cfi_adjust_cfa_offset 16
#define POP add sp, sp, 16; .cfi_adjust_cfa_offset -16
#else
#define PUSH push %rax; .cfi_adjust_cfa_offset 8
#define POP pop %rax; .cfi_adjust_cfa_offset -8
#endif
    .text
    .cfi_startproc
    .rept 50000
    PUSH
    POP
    .endr
    .cfi_endproc
    .section .note.GNU-stack, "", @progbits

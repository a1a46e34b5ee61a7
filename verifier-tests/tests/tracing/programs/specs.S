/* Hits one probe for each form of argument. A probe's name ends in the weight that it adds: 0 if
 * the argument is negative or can't be read. */

/* As if the file had been moved up by this much after its notes were written. */
#define MOVED 0x100

        .macro probe name, arguments
990:    nop
        .pushsection .note.stapsdt, "", "note"
        .balign 4
        .4byte 8, 992f - 991f, 3
        .asciz "stapsdt"
991:    .8byte 990b - MOVED, base - MOVED, 0
        .asciz "spec", "\name", "\arguments"
992:    .balign 4
        .popsection
        .endm

        .section .stapsdt.base, "a"
base:   .byte 0

        .data
        .balign 32
table:  .4byte 10, 20, 30, 40, -1, 1

        .text
        .globl main
        .type main, %function
main:   .cfi_startproc
#ifdef __aarch64__
        mov x0, #-1
        mov x1, #0x102
        adrp x4, table
        add x2, x4, :lo12:table
        mov x3, #2
        add x5, x2, #8
        probe constant_42, "-4@42"
        probe constant_negative_0, "-4@-7"
        probe constant_cut_249, "1@-7"
        probe register_258, "8@x1"
        probe byte_2, "1@x1"
        probe unsigned_65535, "2@x0"
        probe unsigned_4294967295, "4@w0"
        probe signed_0, "-4@x0"
        probe memory_10, "4@[x2]"
        probe offset_40, "-4@[x2, 12] 8@x0"
        probe below_20, "4@[x5, #-4]"
        probe index_30, "4@[x2, x3, lsl 2]"
        probe extended_20, "4@[x5, w0, sxtw 2]"
        probe symbol_20, "4@[x4, #:lo12:table+4]"
        probe memory_signed_0, "-1@[x2, 16]"
        probe memory_8589934591, "8@[x2, 16]"
        probe float_4294967295, "4f@w0"
        probe fault_0, "8@[x3]"
        probe vector_0, "8f@d0"
        mov w0, #0
#else
        mov $-1, %rax
        mov $0x102, %ecx
        lea table(%rip), %rdx
        mov $2, %r8d
        lea 8(%rdx), %r11
        probe constant_42, "-4@$42"
        probe constant_hex_255, "8@$0xff"
        probe constant_negative_0, "-4@$-7"
        probe constant_cut_249, "1@$-7"
        probe register_258, "8@%rcx"
        probe sizeless_258, "%rcx"
        probe byte_2, "1@%cl"
        probe high_byte_1, "1@%ch"
        probe unsigned_65535, "2@%ax"
        probe unsigned_4294967295, "4@%eax"
        probe signed_0, "-4@%eax"
        probe memory_10, "4@(%rdx)"
        probe offset_40, "-4@12(%rdx) 8@%rax"
        probe below_20, "4@-4(%r11)"
        probe index_30, "4@(%rdx,%r8,4)"
        probe index_offset_40, "4@10(%rdx,%r8)"
        probe index_alone_20, "4@4(,%rdx,1)"
        probe symbol_10, "4@table(%rip)"
        probe symbol_after_20, "4@table+4(%rip)"
        probe symbol_before_30, "4@8+table(%rip)"
#ifndef __PIE__
        probe absolute_20, "4@table+4"
        probe absolute_index_30, "4@table(,%r8,4)"
#endif
        probe memory_signed_0, "-1@16(%rdx)"
        probe memory_unsigned_65535, "2@16(%rdx)"
        probe memory_8589934591, "8@16(%rdx)"
        probe float_4294967295, "4f@%eax"
        probe fault_0, "8@(%r8)"
        probe vector_0, "8f@%xmm0"
        xor %eax, %eax
#endif
        probe nonsense_0, "3@?"
        ret
        .cfi_endproc
        .size main, . - main

        .section .note.GNU-stack, "", %progbits

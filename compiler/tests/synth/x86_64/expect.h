/* `expect RULE` gives the rule that the next instruction must get, with and without symbols: a CFA
 * such as rsp_16, then any register that is saved, such as rbx_16. */
    .intel_syntax noprefix
.macro expect rule
"expect \@ \rule":
.endm
.macro function name
    .p2align 4
    .type \name, @function
\name:
.endm

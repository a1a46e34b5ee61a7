/* Functions as an assembler leaves them, with no size and no CFI. Only `exported` and `wrapper`
 * keep their symbols when the library is stripped. */
#ifdef __aarch64__
#define WORK add x0, x0, #1
#define BRANCH cbz x0,
#define JUMP b
#define CALL bl
#define ENTER stp x29, x30, [sp, #-16]!
#define LEAVE ldp x29, x30, [sp], #16
#else
#define WORK inc %rax
#define BRANCH jz
#define JUMP jmp
#define CALL call
#define ENTER push %rbx
#define LEAVE pop %rbx
#endif
#define FUNCTION(name) .p2align 4; .type name, %function; name:

    .text
    .globl exported, wrapper

/* It goes on after its first return, and has a label that another function calls. */
FUNCTION(exported)
    BRANCH 1f
    ret
    .p2align 4
1:  WORK
.Linner:
    WORK
    ret

/* Nothing refers to it. */
FUNCTION(unreferenced)
1:  WORK
    BRANCH 1b
    ret

/* It ends with a tail call to the next function. */
FUNCTION(wrapper)
    WORK
    JUMP tail_callee

/* It ends with a call that never returns. */
FUNCTION(tail_callee)
    ENTER
    CALL endless

FUNCTION(after_call)
    ENTER
    JUMP 2f
1:  WORK
2:  BRANCH 1b
    CALL .Linner
    LEAVE
    ret

FUNCTION(endless)
1:  WORK
    JUMP 1b

/* It is longer than the blocks in which code is analysed. */
FUNCTION(unrolled)
    .rept 10000
    WORK
    .endr
    ret

/* Nothing reaches this, and it can't be a function's start, since it has no frame to take down. */
fragment:
    LEAVE
    ret

    .section .note.GNU-stack, "", %progbits

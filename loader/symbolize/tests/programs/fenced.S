/* x86-64 functions with no size and no CFI, padded as lld pads them. Every symbol is local. */
#define FUNCTION(name) .p2align 4, 0xcc; name:

    .text
    .rept 64
    int3
    .endr

/* Its constants hold the filler's bytes, at every alignment. */
FUNCTION(divides)
    push %rbx
    .rept 32
    movabs $0xcccccccccccccccd, %rax
    push %rax
    .endr
    add $256, %rsp
    pop %rbx
    ret

/* It pushes arguments from an aligned address right after a call, as a prologue would push. */
FUNCTION(passes)
    push %rbx
    .rept 5
    mov %eax, %ecx
    .endr
    call divides
    mov %eax, %ecx
    mov %eax, %edx
    push %rax
    push %rax
    call divides
    add $16, %rsp
    pop %rbx
    ret

/* It checks an argument, and runs on into the next function. */
FUNCTION(checks)
    cmp %rdx, %rcx
    jb divides
    .p2align 4
copies:
    mov %rdi, %rax
    ret

/* It is as short as `checks` up to its loop, which is aligned too. */
FUNCTION(loops)
    xor %eax, %eax
    .p2align 4
1:  dec %rdi
    jnz 1b
    ret

/* It is too long to be analysed in one piece. */
FUNCTION(unrolled)
    .rept 30000
    inc %rax
    .endr
    ret

FUNCTION(last)
    ret

    .section .note.GNU-stack, "", %progbits

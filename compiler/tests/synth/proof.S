/* Calls of every kind, for the proof. The label after a call says what it called. */
#ifdef __x86_64__
#define RETURN_COLUMN rip
#define CALL call
#define TRAP ud2
#define CALL_POINTER call *8(%r12)
#define BRANCH jz
#define JUMP_POINTER jmp *%rdx
#define JUMP jmp
#define WORK inc %eax
#define POINTER rdx
#define THUNK call 2f; 1: pause; jmp 1b; 2: mov %r11, (%rsp); ret
#else
#define RETURN_COLUMN x30
#define CALL bl
#define TRAP brk 0
#define CALL_POINTER blr x1
#define BRANCH b.eq
#define JUMP_POINTER br x2
#define JUMP b
#define WORK add x0, x0, 1
#define POINTER x2
#define THUNK mov x30, x1; ret
#endif

    .macro function name
    .balign 16
    .type \name, %function
\name:
    .cfi_startproc
    .endm

    .globl _start
function _start
    .cfi_undefined RETURN_COLUMN
    CALL caller
    nop
in_root:
    TRAP
    .cfi_endproc

function caller
    .irp name, leaf, tail_caller, stub, thunk, bare_thunk, runs_on, split, bare, no_return, calls_or_jumps
    CALL \name
called_\name:
    .endr
    CALL_POINTER
called_pointer:
    .rept 8
    nop
    .endr
no_call:
    ret
    .cfi_endproc

function leaf
    ret
    .cfi_endproc

function other
    ret
    .cfi_endproc

function tail_caller
    BRANCH leaf
    ret
    .cfi_endproc

function stub
    JUMP_POINTER
    .cfi_endproc

/* A thunk jumps to a pointer by returning to it. */
function thunk
    THUNK
    .cfi_endproc

function runs_on
    WORK
    .cfi_endproc
function next_door
    ret
    .cfi_endproc

function no_return
    CALL leaf
    .cfi_endproc
function after_no_return
    ret
    .cfi_endproc

function split
    BRANCH cold_part
    ret
    .cfi_endproc
function cold_part
    ret
    .cfi_endproc
/* Only the tables for exceptions lead to this part. */
function landing_pad
    .cfi_def_cfa_offset 32
    TRAP
    .cfi_endproc

/* As in longjmp, the caller is the place that the code is about to go to. */
function jumps_far
    .cfi_register RETURN_COLUMN, POINTER
    JUMP_POINTER
    .cfi_endproc

function trampoline
    .cfi_signal_frame
    nop
in_trampoline:
    nop
    TRAP
    .cfi_endproc

/* The rest has no CFI. */
    .balign 16
bare:
    BRANCH in_bare
    ret
in_bare:
    JUMP leaf

bare_thunk:
    THUNK

/* A jump leads to the callee, but so does a call, and the callee's CFI skips that caller. */
function calls_or_jumps
    BRANCH 1f
    CALL claims_a_frame
    TRAP
1:  JUMP claims_a_frame
    .cfi_endproc

function claims_a_frame
    nop
#ifdef __x86_64__
    .cfi_def_cfa_offset 16
#endif
in_claimed_frame:
    WORK
    ret
    .cfi_endproc

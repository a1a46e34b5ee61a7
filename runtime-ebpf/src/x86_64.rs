//! What the kernel saves of an x86-64 thread, and where.

use ehbpf_compiler::Register;
use ehbpf_compiler::arch::x86_64::*;
use ehbpf_compiler::ir::{Cond, Field, Ptr};

pub use ehbpf_compiler::arch::x86_64::{FRAME_EDGES, MAX_FRAME_POINTER_DISTANCE};

pub const PC: Register = RIP;
pub const SP: Register = RSP;
pub const FP: Register = RBP;

/// Code may keep data this far below the stack pointer.
pub const RED_ZONE: u32 = 128;

/// The registers in `struct pt_regs`, which a perf event's context starts with too.
pub const SAVED_REGISTERS: [(Register, Field); 17] = [
    (R15, word(0)),
    (R14, word(1)),
    (R13, word(2)),
    (R12, word(3)),
    (RBP, word(4)),
    (RBX, word(5)),
    (R11, word(6)),
    (R10, word(7)),
    (R9, word(8)),
    (R8, word(9)),
    (RAX, word(10)),
    (RCX, word(11)),
    (RDX, word(12)),
    (RSI, word(13)),
    (RDI, word(14)),
    (RIP, word(16)),
    (RSP, word(19)),
];
/// The number of the system call that the thread is in, or else negative.
pub const SYSTEM_CALL: Field = word(15);
pub const ARGUMENTS: [Register; 4] = [RDI, RSI, RDX, R10];
const CODE_SEGMENT: Field = word(17);
const USER_SEGMENT_64: u8 = 0x33;
/// In `thread_info.status`: the system call is a 32-bit one, or an exec of a 32-bit program.
pub const IN_FOREIGN_CALL: u32 = 2;
/// A call pushes this much.
pub const RETURN_ADDRESS_BYTES: u32 = 8;
/// `int3`, which leaves the pc after itself.
pub const BREAKPOINT: u8 = 0xcc;
const SYSCALL_BYTES: u8 = 2;

pub mod system_call {
    pub const MMAP: u32 = 9;
    pub const MPROTECT: u32 = 10;
    pub const RT_SIGRETURN: u32 = 15;
    pub const MREMAP: u32 = 25;
    pub const SHMAT: u32 = 30;
    pub const EXECVE: u32 = 59;
    pub const EXECVEAT: u32 = 322;
    pub const PKEY_MPROTECT: u32 = 329;
}

/// Offsets in the `ucontext_t` of a signal frame, which is aligned to 16.
pub mod signal_context {
    pub const STACK: u32 = 16;
    pub const STACK_SIZE: u32 = 32;
    pub const SP: u32 = 160;
    /// The most that lies between it and the top of a signal stack: the FPU's state, AMX included.
    pub const MAX_DEPTH: u32 = 16 << 10;
}

const fn word(index: usize) -> Field {
    Field::new(8 * index, 8)
}

pub fn saved(register: Register) -> Field {
    let found = SAVED_REGISTERS.iter().find(|saved| saved.0 == register);
    found.expect("a general register").1
}

pub fn is_user_mode(registers: Ptr<'_>) -> Cond {
    registers.load(CODE_SEGMENT).any_bits(3)
}

pub fn is_native(registers: Ptr<'_>) -> Cond {
    (registers.load(CODE_SEGMENT) & 0xff).eq(USER_SEGMENT_64)
}

/// The pc of a thread that is in the kernel. A signal trampoline ends with its system call, so
/// while that runs, the saved pc is already past the trampoline's rule.
pub fn pc_in_kernel(registers: Ptr<'_>) -> ehbpf_compiler::ir::Int<'_> {
    let pc = registers.load(saved(RIP));
    let is_returning = registers.load(SYSTEM_CALL).eq(system_call::RT_SIGRETURN);
    // `syscall` leaves the pc in rcx too, until the interrupted registers come back.
    registers.builder().select(
        is_returning.and(registers.load(saved(RCX)).eq(pc)),
        pc - SYSCALL_BYTES,
        pc,
    )
}

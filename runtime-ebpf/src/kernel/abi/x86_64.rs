//! The kernel's ABI on x86-64.

use ehbpf_compiler::arch::x86_64::{R10, R14, RCX, RDI, RDX, RIP, RSI};
use ehbpf_ir::{Field, Int, Ptr};

use super::{Abi, SystemCalls, word};

const CODE_SEGMENT: Field = word(17);
const USER_SEGMENT_64: u8 = 0x33;
const RT_SIGRETURN: u32 = 15;
const SYSCALL_BYTES: u8 = 2;

pub const ABI: Abi = Abi {
    words: &[10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16],
    system_call: word(15),
    arguments: [RDI, RSI, RDX, R10],
    goroutine: R14,
    calls: SystemCalls {
        mmap: 9,
        mprotect: 10,
        pkey_mprotect: 329,
        mremap: 25,
        shmat: 30,
        execve: 59,
        execveat: 322,
    },
    compat_call_flag: Some(2),
    return_address_bytes: 8,
    passed_breakpoint: Some(0xcc),
    instruction_bytes: None,
    signal_sp: 160,
    // This covers the FPU state, including AMX.
    signal_depth: 16 << 10,
    is_weakly_ordered: false,
    is_user_mode: |registers| registers.load(CODE_SEGMENT).any_bits(3),
    is_native: |registers| (registers.load(CODE_SEGMENT) & 0xff).eq(USER_SEGMENT_64),
    pc_in_kernel,
};

fn pc_in_kernel(registers: Ptr<'_>) -> Int<'_> {
    let pc = registers.load(ABI.saved(RIP));
    let is_returning = registers.load(ABI.system_call).eq(RT_SIGRETURN);
    // `syscall` copies the pc to rcx. If they differ, `rt_sigreturn` has already restored the
    // interrupted registers.
    registers.builder().select(
        is_returning.and(registers.load(ABI.saved(RCX)).eq(pc)),
        pc - SYSCALL_BYTES,
        pc,
    )
}

//! What the oracle knows of x86-64.

use ehbpf_compiler::arch::x86_64::{FS_BASE, RAX, RIP};
use ehbpf_compiler::{Register, Registers};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic};

use super::ptrace::UserRegisters;
use super::shadow::Flow;
use super::space::Memory;

/// Where a handler finds the interrupted pc, from its stack pointer on entry.
pub const SIGNAL_FRAME_PC: u64 = 8 + 168;
pub const SYSTEM_CALL_BYTES: u64 = 2;
pub const SYSTEM_CALL_NUMBER: Register = RAX;
/// How far a call moves the stack pointer.
pub const PUSHED_BY_CALL: u64 = 8;
const PAUSE_AND_LFENCE: [u8; 5] = [0xf3, 0x90, 0x0f, 0xae, 0xe8];

pub fn registers(r: &UserRegisters) -> Registers {
    let by_dwarf_number: [u64; RIP.0 as usize] = [
        r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8, r.r9, r.r10, r.r11, r.r12,
        r.r13, r.r14, r.r15,
    ];
    let mut registers = Registers::new(r.rip, r.rsp, r.rbp);
    for (number, value) in (0..).zip(by_dwarf_number) {
        registers.set(Register(number), value);
    }
    registers.set(FS_BASE, r.fs_base);
    registers
}

/// Returns the return address of a thread that is at a function's first instruction.
pub fn return_address(registers: &Registers, memory: &mut Memory) -> u64 {
    memory.word(registers.sp()).unwrap_or(0)
}

pub fn flow(pc: u64, memory: &Memory) -> Flow {
    let bytes: [u8; 15] = memory.instruction(pc);
    let instruction = Decoder::with_ip(64, &bytes, pc, DecoderOptions::NONE).decode();
    match (instruction.mnemonic(), instruction.flow_control()) {
        (Mnemonic::Syscall, _) => Flow::SystemCall,
        // A retpoline's call is never returned to, and its `ret` goes where the register points.
        (Mnemonic::Call, _) if memory.instruction(instruction.next_ip()) == PAUSE_AND_LFENCE => {
            Flow::Other
        }
        (_, FlowControl::Return) if follows_store_to_top(pc, memory) => Flow::IndirectJump,
        (Mnemonic::Call, _) => Flow::Call { returns_to: instruction.next_ip() },
        (_, FlowControl::Return) => Flow::Return,
        (_, FlowControl::IndirectBranch) => Flow::IndirectJump,
        _ => Flow::Other,
    }
}

/// Returns whether the instruction before `pc` is `mov [rsp], REGISTER`.
fn follows_store_to_top(pc: u64, memory: &Memory) -> bool {
    matches!(memory.instruction(pc - 4), [0x48 | 0x4c, 0x89, operands, 0x24] if operands & 0xc7 == 4)
}

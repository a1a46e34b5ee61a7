//! The trampolines of x86-64's C libraries.

use std::ops::Range;

use super::X86_64;
use super::decode::Instructions;
use crate::arch::x86_64::*;
use crate::rule::{Register, Rule};
use crate::synth::analysis::instruction_set::{Flow, Instruction};
use crate::synth::analysis::trampolines::{Trampoline, signal_frame};
use crate::synth::program::Program;

/// `mov rax, 15; syscall` and `mov eax, 15; syscall`
const SIGRETURN: [&[u8]; 2] = [b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05", b"\xb8\x0f\0\0\0\x0f\x05"];

/// glibc's `__start_context`: `mov rsp, rbx; mov rdi, [rsp]; test rdi, rdi; je`
const START_CONTEXT: &[u8] = b"\x48\x89\xdc\x48\x8b\x3c\x24\x48\x85\xff\x74";
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
const RET: u8 = 0xc3;
const CALL: u8 = 0xe8;

/// The order of the registers in the kernel's `struct sigcontext`, and its offset in `ucontext`.
const SIGCONTEXT: [Register; 17] =
    [R8, R9, R10, R11, R12, R13, R14, R15, RDI, RSI, RBP, RBX, RDX, RAX, RCX, RSP, RIP];
const SIGCONTEXT_OFFSET: i64 = 40;

pub fn signal_trampoline(program: &Program, address: u64) -> Option<Trampoline> {
    let code = program.memory.code(address);
    let pattern = SIGRETURN.iter().find(|pattern| code.starts_with(pattern))?;
    // The byte before may end another function's call or `ret`, and must then keep that function's
    // rule.
    let before = program.memory.data::<5>(address.wrapping_sub(5));
    let is_shared = matches!(before, None | Some([CALL, ..] | [.., RET]));
    // During the system call the pc is past the trampoline's end, so cover that too if it is
    // padding.
    let end = address + pattern.len() as u64;
    let next = Instructions::at(program, end).next();
    let is_free = next.is_some_and(|next| next.flow() == Flow::Trap || next.is_nop());
    let bytes = address - u64::from(!is_shared)..end + u64::from(is_free);
    let frame = signal_frame::<X86_64>(&SIGCONTEXT, SIGCONTEXT_OFFSET);
    Some(Trampoline { start: address, bytes, rule: Rule::Frame(frame) })
}

/// Returns a row for the byte after each signal trampoline that has CFI, if that byte needs the
/// rule and has none.
pub fn after_signal_trampolines(program: &Program) -> Vec<(Range<u64>, Rule)> {
    let is_signal = |rule: &Rule| matches!(rule, Rule::Frame(frame) if frame.signal);
    let ends = program.known_rows_where(is_signal).map(|row| row.end);
    let rows = ends.filter(|&end| program.gap_at(end).is_some()).filter_map(|end| {
        let starts = SIGRETURN.iter().map(|code| end.wrapping_sub(code.len() as u64));
        let mut trampolines = starts.filter_map(|start| signal_trampoline(program, start));
        Some((end..end + 1, trampolines.find(|t| t.bytes.end > end)?.rule))
    });
    rows.collect()
}

pub fn context_trampolines(program: &Program, code: Range<u64>) -> Vec<u64> {
    let mut starts = program.memory.find(code, START_CONTEXT);
    for start in &mut starts {
        if program.memory.data(start.wrapping_sub(4)) == Some(ENDBR64) {
            *start -= 4;
        }
    }
    starts
}

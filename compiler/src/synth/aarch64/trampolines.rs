//! The trampolines of the vDSO and of aarch64's C libraries.

use std::ops::Range;

use super::Aarch64;
use super::decode::instruction_at;
use super::instruction::{LENGTH, Operation};
use crate::arch::aarch64::{PC, SP, x};
use crate::expression::{BinaryOp, Op};
use crate::rule::{Cfa, Register, Rule};
use crate::synth::analysis::instruction_set::{Flow, Instruction};
use crate::synth::analysis::trampolines::{Trampoline, distance_to, signal_frame};
use crate::synth::program::Program;

/// `mov x8, #139; svc #0` and `mov w8, #139; svc #0`
const SIGRETURN: [&[u8]; 2] = [b"\x68\x11\x80\xd2\x01\0\0\xd4", b"\x68\x11\x80\x52\x01\0\0\xd4"];

/// `mov x0, x19`, with which glibc's `__startcontext` passes on the context to resume.
const START_CONTEXT: &[u8] = b"\xe0\x03\x13\xaa";

/// In the kernel's `struct rt_sigframe`, x0 follows a `siginfo_t`, the head of a `ucontext` and
/// the address of the fault.
const SIGCONTEXT_OFFSET: i64 = 128 + 176 + 8;

pub fn signal_trampoline(program: &Program, start: u64) -> Option<Trampoline> {
    let code = program.memory.code(start);
    let end = start + SIGRETURN.iter().find(|pattern| code.starts_with(pattern))?.len() as u64;
    let registers: Vec<Register> = (0..SP.0).map(x).chain([SP, PC]).collect();
    let mut frame = signal_frame::<Aarch64>(&registers, SIGCONTEXT_OFFSET);
    let before = instruction_at(program, start.wrapping_sub(LENGTH));
    let first = match before {
        // Its return address is the same as a handler's.
        Some(call) if call.flow() == Flow::Call => start,
        Some(nop) if nop.is_nop() => nop.address,
        // musl's follows another function's `ret`. A sample right there must not find a signal
        // frame, so its CFA is made to divide by zero.
        Some(other) => {
            if let Cfa::Expression(cfa) = &mut frame.cfa {
                cfa.0.push(Op::Const(0));
                cfa.0.extend(distance_to::<Aarch64>(other.address));
                cfa.0.extend([Op::Binary(BinaryOp::Div), Op::Binary(BinaryOp::Add)]);
            }
            other.address
        }
        None => start,
    };
    // During the system call the pc is past the end.
    let next = instruction_at(program, end);
    let is_free = next.is_some_and(|next| next.flow() == Flow::Trap || next.is_nop());
    let bytes = first..end + if is_free { LENGTH } else { 0 };
    Some(Trampoline { start, bytes, rule: Rule::Frame(frame) })
}

/// `__startcontext` is `mov x0, x19; cbnz x0, setcontext; b exit`, perhaps after a landing pad.
pub fn context_trampolines(program: &Program, code: Range<u64>) -> Vec<u64> {
    let operation = |address| instruction_at(program, address).map(|found| found.operation);
    let starts = program.memory.find(code, START_CONTEXT).into_iter().filter_map(|copy| {
        let (Operation::Branch(resume, _), Operation::Jump(_)) =
            (operation(copy + LENGTH)?, operation(copy + 2 * LENGTH)?)
        else {
            return None;
        };
        let mut start = copy;
        let is_pad = |at| matches!(operation(at), Some(Operation::Nop | Operation::LandingPad));
        let function = program.function_at(copy);
        if function.start != copy && is_pad(copy.wrapping_sub(LENGTH)) {
            start -= LENGTH;
        }
        // Compiled code can look like this in the middle of a function, but not at its start.
        let is_whole = function == (start..copy + 3 * LENGTH)
            || (function.is_empty() && program.is_boundary(start));
        (is_whole && !(start..copy + 3 * LENGTH).contains(&resume)).then_some(start)
    });
    starts.collect()
}

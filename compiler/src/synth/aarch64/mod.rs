//! aarch64 machine code, for the analysis.

mod addresses;
mod corrections;
pub mod decode;
mod effects;
mod epilogue;
mod go;
pub mod instruction;
mod references;
mod start;
mod step;
mod trampolines;

use std::ops::Range;

use super::analysis::instruction_set::InstructionSet;
use super::analysis::trampolines::Trampoline;
use super::analysis::value::Value;
use super::analysis::{References, state};
use super::program::Program;
use crate::Arch;
use crate::arch::aarch64::{SP, VG, X30, x};
use crate::rule::{Register, Rule};
use instruction::{Formula, Instruction, LENGTH, Operand, Operation};
use step::Interpreter;

#[derive(Clone, Default)]
pub struct Aarch64;

type State = state::State<Aarch64>;

/// The registers that veneers and PLT stubs may use. Compilers also make indirect tail calls
/// through them.
const INTRA_PROCEDURE: [Register; 2] = [x(16), x(17)];

impl InstructionSet for Aarch64 {
    type Instruction = Instruction;
    type Interpreter = Interpreter;
    type Registers = [Value; SP.0 as usize + 1];
    const UNKNOWN: Self::Registers = [Value::Unknown; _];

    const ARCH: Arch = Arch::Aarch64;
    /// The link register, and x0 to x18.
    const SCRATCH: &[Register] = &{
        let mut registers = [X30; 20];
        let mut at = 1;
        while at < registers.len() {
            registers[at] = x(at as u8 - 1);
            at += 1;
        }
        registers
    };
    /// The stack pointer moves only in prologues and epilogues, so fp-based rules would save no
    /// rows.
    const PREFERS_FRAME_POINTER: bool = false;
    const HAS_SYNCHRONOUS_CFI: bool = true;
    const VECTOR_GRANULES: Option<Register> = Some(VG);

    const SYSTEM_CALL_NUMBER: Register = x(8);
    const FIRST_ARGUMENT: Register = x(0);
    const RESULT: Register = x(0);
    const CLONE_SYSTEM_CALLS: [u64; 2] = [220, 435];
    const FINAL_SYSTEM_CALLS: [u64; 3] = [139, 93, 94];

    const ENTRY_ALIGNMENT: u64 = LENGTH;
    const FILLER: u8 = 0xd4;
    /// `stp x29, x30, [sp, #-16]!; mov x29, sp; stp xzr, x0, [sp, #-32]!; stp x1, x27, [sp, #16]`
    const V8_PROLOGUE: &[u8] = b"\xfd\x7b\xbf\xa9\xfd\x03\x00\x91\xff\x03\xbe\xa9\xe1\x6f\x01\xa9";

    fn instructions<'a>(program: &'a Program<'a>, at: u64) -> impl Iterator<Item = Instruction> {
        decode::instructions(program, at)
    }

    fn step(interpreter: &mut Interpreter, state: &mut State, instruction: &Instruction) {
        interpreter.step(state, instruction);
    }

    fn take_branch(_: &mut Interpreter, state: &mut State, branch: &Instruction) {
        if let Operation::Branch(_, condition) = branch.operation {
            step::assume(state, condition, state::Side::Taken);
        }
    }

    fn enter_callee(state: &mut State) {
        step::enter_callee(state);
    }

    /// After a call, the link register holds nothing useful. Code that treats it as its own return
    /// address must be another function or another path, following a call that doesn't return.
    fn is_expected(state: &State, instruction: &Instruction) -> bool {
        state.get(X30) != Value::Link
            || match instruction.operation {
                Operation::LandingPad | Operation::Return(X30) => false,
                Operation::Store(transfer) => !transfer.registers.contains(&Some(X30)),
                Operation::JumpTo(target) => {
                    !INTRA_PROCEDURE.contains(&target)
                        || matches!(state.get(target), Value::Element(_))
                }
                _ => true,
            }
    }

    fn calls_label(program: &Program, call: &Instruction) -> bool {
        let Operation::Call(target) = call.operation else { return false };
        let mut code = decode::instructions(program, target);
        let Some((first, source)) = code.next().and_then(|i| Some((i, i.copies()?))) else {
            return false;
        };
        let jumps = first.writes_to(X30)
            && code.next().is_some_and(|second| second.operation == Operation::Return(X30));
        jumps || (source == X30 && target == call.address + LENGTH)
    }

    fn call_target(state: &State, call: &Instruction) -> Value {
        match call.operation {
            Operation::CallTo(target) => state.get(target),
            _ => Value::Unknown,
        }
    }

    fn moves_stack_pointer(program: &Program, function: &Range<u64>) -> bool {
        let code = decode::instructions(program, function.start).take(2);
        code.take_while(|i| i.address < function.end).any(|i| i.writes_to(SP))
    }

    fn jump_target(state: &State, jump: &Instruction) -> Value {
        match jump.operation {
            Operation::JumpTo(target) => state.get(target),
            _ => Value::Unknown,
        }
    }

    fn pointer_slot(program: &Program, branch: &Instruction) -> Option<u64> {
        addresses::pointer_slot(program, branch)
    }

    fn pushed_by_plt(program: &Program, jump: &Instruction, _: u64) -> i32 {
        addresses::pushed_by_plt(program, jump)
    }

    fn taken_address(program: &Program, instruction: &Instruction) -> Option<u64> {
        addresses::made_by(program, instruction)
    }

    fn mentioned_address(program: &Program, instruction: &Instruction) -> Option<u64> {
        addresses::made_by(program, instruction)
            .or_else(|| addresses::literal(program, instruction))
    }

    fn uses_only_scratch(instruction: &Instruction) -> bool {
        let (first, second) = match instruction.operation {
            Operation::Nop | Operation::LandingPad | Operation::LoadLiteral(_) => (None, None),
            Operation::Compute { formula, .. } => match formula {
                Formula::Add(left, right) | Formula::Subtract(left, right) => {
                    (Some(left), Some(right))
                }
                Formula::And(source, _) | Formula::AddVectors(source, _) => (Some(source), None),
                _ => (None, None),
            },
            Operation::Load(transfer) => (Some(transfer.base), Some(transfer.offset)),
            Operation::JumpTo(target) => (Some(target), None),
            _ => return false,
        };
        let second = match second {
            Some(Operand::Register { register, .. }) => Some(register),
            _ => None,
        };
        instruction.written().chain(first).chain(second).all(|used| Self::SCRATCH.contains(&used))
    }

    fn references(program: &Program, code: &[Range<u64>], targets: &[u64]) -> References {
        references::references(program, code, targets)
    }

    fn taken_by_described_code(
        program: &Program,
        code: &[Range<u64>],
        targets: &[u64],
    ) -> Vec<u64> {
        references::taken_by_described_code(program, code, targets)
    }

    fn signal_trampoline(program: &Program, address: u64) -> Option<Trampoline> {
        trampolines::signal_trampoline(program, address)
    }

    fn context_trampolines(program: &Program, code: Range<u64>) -> Vec<u64> {
        trampolines::context_trampolines(program, code)
    }

    fn corrections(
        program: &Program,
        gaps: &[Range<u64>],
        libc: &[Range<u64>],
    ) -> Vec<(Range<u64>, Rule)> {
        let mut rows = corrections::before_link_is_copied(program);
        rows.extend(corrections::in_context_switches(program));
        rows.extend(corrections::in_lazy_resolver(program));
        rows.extend(corrections::jump_to_main(program));
        rows.extend(gaps.iter().flat_map(|gap| corrections::erratum_veneers(program, gap)));
        if !libc.is_empty() {
            rows.extend(start::outermost_frames(program));
        }
        for code in libc {
            rows.extend(corrections::after_clone(program, code));
            rows.extend(corrections::after_link_is_lost(program, code));
        }
        rows
    }

    fn switches_to_handlers(program: &Program) -> Vec<u64> {
        corrections::switches_to_handlers(program)
    }
}

//! x86-64 machine code, for the analysis.

mod contexts;
pub mod decode;
mod effects;
mod epilogue;
mod go;
mod haskell;
mod labels;
mod references;
mod step;
mod stored;
mod trampolines;

use std::ops::Range;

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpKind};

use super::analysis::instruction_set::{InstructionSet, StoredFunction};
use super::analysis::trampolines::Trampoline;
use super::analysis::value::Value;
use super::analysis::{References, state};
use super::program::Program;
use crate::Arch;
use crate::arch::x86_64::*;
use crate::rows::Rows;
use crate::rule::{Cfa, Register, Rule};
use decode::{Instructions, fixed_operand, general};
use step::Interpreter;

#[derive(Clone, Default)]
pub struct X86_64;

type State = state::State<X86_64>;

impl InstructionSet for X86_64 {
    type Instruction = Instruction;
    type Interpreter = Interpreter;
    type Registers = [Value; RIP.0 as usize];
    const UNKNOWN: Self::Registers = [Value::Unknown; _];

    const ARCH: Arch = Arch::X86_64;
    const SCRATCH: &[Register] = &[RAX, RDX, RCX, RSI, RDI, R8, R9, R10, R11];
    const PREFERS_FRAME_POINTER: bool = true;

    const SYSTEM_CALL_NUMBER: Register = RAX;
    const FIRST_ARGUMENT: Register = RDI;
    const RESULT: Register = RAX;
    const CLONE_SYSTEM_CALLS: [u64; 2] = [56, 435];
    const FINAL_SYSTEM_CALLS: [u64; 3] = [15, 60, 231];

    const ENTRY_ALIGNMENT: u64 = 16;
    const FILLER: u8 = 0xcc;
    /// `push rbp; mov rbp, rsp; push rsi; push rdi; push rax`
    const V8_PROLOGUE: &[u8] = b"\x55\x48\x89\xe5\x56\x57\x50";
    /// `jmp [r13-8]`, `jmp [r13-16]` and `jmp [rbp]`
    const GHC_MARKS: &[&[u8]] = &[b"\x41\xff\x65\xf8", b"\x41\xff\x65\xf0", b"\xff\x65\x00"];

    fn instructions<'a>(program: &'a Program<'a>, at: u64) -> impl Iterator<Item = Instruction> {
        Instructions::at(program, at)
    }

    fn step(interpreter: &mut Interpreter, state: &mut State, instruction: &Instruction) {
        interpreter.step(state, instruction);
    }

    fn take_branch(interpreter: &mut Interpreter, state: &mut State, branch: &Instruction) {
        interpreter.take_branch(state, branch);
    }

    fn state_at_entry(program: &Program, entry: u64) -> State {
        let mut state = State::entry();
        // glibc ends the FDE of `clone` between `mov eax, N` and `syscall`.
        if let Some([0xb8, a, b, c, d, 0x0f, 0x05]) = program.memory.data(entry.wrapping_sub(5)) {
            state.set(RAX, Value::Const(u32::from_le_bytes([a, b, c, d]).into()));
        }
        state
    }

    /// A function can follow data only after padding.
    fn may_follow_data(program: &Program, address: u64) -> bool {
        matches!(program.memory.data(address - 1), Some([0 | 0x90 | Self::FILLER]))
    }

    fn calls_label(program: &Program, call: &Instruction) -> bool {
        labels::calls_label(program, call)
    }

    fn call_target(state: &State, call: &Instruction) -> Value {
        general(call.op0_register()).map_or(Value::Unknown, |register| state.get(register))
    }

    fn moves_stack_pointer(program: &Program, function: &Range<u64>) -> bool {
        contexts::moves_stack_pointer(program, function)
    }

    fn retpoline_users(program: &Program, may_read_all: bool) -> Vec<Range<u64>> {
        labels::retpoline_users(program, may_read_all)
    }

    fn jump_target(state: &State, jump: &Instruction) -> Value {
        match step::read(state, jump, 0) {
            element @ Value::Element(_) => element,
            _ => Value::Unknown,
        }
    }

    fn pointer_slot(_: &Program, branch: &Instruction) -> Option<u64> {
        fixed_operand(branch)
    }

    /// The PLT header pushes `GOT[1]` on top of the stub's index, and jumps through `GOT[2]`.
    fn pushed_by_plt(program: &Program, jump: &Instruction, slot: u64) -> i32 {
        const PUSH_LENGTH: u64 = 6;
        let before = Instructions::at(program, jump.ip().wrapping_sub(PUSH_LENGTH)).next();
        let is_head = before.is_some_and(|push| {
            push.mnemonic() == Mnemonic::Push && fixed_operand(&push) == Some(slot.wrapping_sub(8))
        });
        if is_head { 16 } else { 0 }
    }

    fn taken_address(_: &Program, instruction: &Instruction) -> Option<u64> {
        match instruction.mnemonic() {
            Mnemonic::Lea => fixed_operand(instruction),
            Mnemonic::Mov if instruction.op0_kind() == OpKind::Register => {
                instruction.try_immediate(1).ok()
            }
            _ => None,
        }
    }

    fn mentioned_address(_: &Program, instruction: &Instruction) -> Option<u64> {
        let has_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        has_memory.then(|| instruction.memory_displacement64())
    }

    fn uses_only_scratch(instruction: &Instruction) -> bool {
        let mut info = InstructionInfoFactory::new();
        let used = info.info(instruction).used_registers().iter();
        used.filter_map(|used| general(used.register())).all(|r| Self::SCRATCH.contains(&r))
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

    fn stored_functions(
        program: &Program,
        code: &[Range<u64>],
        is_function: impl Fn(u64) -> bool,
    ) -> Vec<StoredFunction> {
        stored::stored_functions(program, code, is_function)
    }

    fn haskell_rules(program: &Program, code: &[Range<u64>]) -> Rows {
        haskell::rules(program, code)
    }

    fn signal_trampoline(program: &Program, address: u64) -> Option<Trampoline> {
        trampolines::signal_trampoline(program, address)
    }

    fn context_trampolines(program: &Program, code: Range<u64>) -> Vec<u64> {
        trampolines::context_trampolines(program, code)
    }

    fn corrections(
        program: &Program,
        _: &[Range<u64>],
        _: &[Range<u64>],
    ) -> Vec<(Range<u64>, Rule)> {
        let mut rows = trampolines::after_signal_trampolines(program);
        rows.extend(contexts::in_setcontext(program));
        rows
    }

    fn switches_to_handlers(program: &Program) -> Vec<u64> {
        /// `mov rsp, rcx`
        const SWITCH: [u8; 3] = [0x48, 0x89, 0xcc];
        let counts_from_rcx =
            |rule: &Rule| matches!(rule, Rule::Frame(frame) if frame.cfa == Cfa::Offset(RCX, 8));
        let candidates = program.known_rows_where(counts_from_rcx);
        let switches = candidates.map(|row| row.end.wrapping_sub(SWITCH.len() as u64));
        switches.filter(|&switch| program.memory.data(switch) == Some(SWITCH)).collect()
    }
}

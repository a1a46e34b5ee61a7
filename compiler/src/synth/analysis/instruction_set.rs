//! All that the analysis needs to know about a machine's code.

use std::ops::Range;

use super::state::State;
use super::trampolines::Trampoline;
use super::unconfirmed::References;
use super::value::Value;
use crate::Arch;
use crate::rule::{Register, Rule};
use crate::synth::program::Program;

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// To the next one, or, from a conditional branch, to its target.
    Next,
    Call,
    Jump,
    IndirectJump,
    Return,
    /// The program dies.
    Trap,
}

pub trait Instruction: Copy {
    fn ip(&self) -> u64;
    fn next_ip(&self) -> u64;
    fn flow(&self) -> Flow;
    /// Where a direct call, jump or branch goes.
    fn target(&self) -> Option<u64>;
    fn is_nop(&self) -> bool;
    fn is_system_call(&self) -> bool;
    /// Whether this is more likely data than an instruction of a user program.
    fn is_implausible(&self) -> bool;

    /// Whether a jump may land inside it. Any other overlap means that this isn't code.
    fn has_optional_prefix(&self) -> bool {
        false
    }

    fn falls_through(&self) -> bool {
        matches!(self.flow(), Flow::Next | Flow::Call)
    }
}

pub trait InstructionSet: Clone + Default {
    type Instruction: Instruction;
    /// What [`InstructionSet::step`] keeps between instructions.
    type Interpreter: Default;
    /// The general registers, by their DWARF numbers.
    type Registers: Copy + PartialEq + AsRef<[Value]> + AsMut<[Value]>;
    const UNKNOWN: Self::Registers;

    const ARCH: Arch;
    const PC: Register = Self::ARCH.pc();
    const SP: Register = Self::ARCH.sp();
    const FP: Register = Self::ARCH.fp();
    const LINK: Option<Register> = Self::ARCH.link();
    const CALLEE_SAVED: &[Register] = Self::ARCH.callee_saved();
    /// All the other general registers, but for the stack pointer.
    const SCRATCH: &[Register];
    /// The height of the stack at a function's entry.
    const ENTRY_HEIGHT: i32 = if Self::LINK.is_some() { 0 } else { 8 };
    /// Whether a rule counts from a frame pointer even if the stack's height is known.
    const PREFERS_FRAME_POINTER: bool;

    /// Whether compilers write CFI that is only true at calls.
    const HAS_SYNCHRONOUS_CFI: bool = false;
    /// The register that holds an eighth of the length of a scalable vector.
    const VECTOR_GRANULES: Option<Register> = None;

    const SYSTEM_CALL_NUMBER: Register;
    /// Where a system call leaves its result.
    const RESULT: Register;
    /// `clone` and `clone3`.
    const CLONE_SYSTEM_CALLS: [u64; 2];
    /// `rt_sigreturn`, `exit` and `exit_group`.
    const FINAL_SYSTEM_CALLS: [u64; 3];

    const INSTRUCTION_ALIGNMENT: u64 = 1 << Self::ARCH.instruction_shift();
    /// What a function that has no symbol must be aligned to, to be looked for.
    const ENTRY_ALIGNMENT: u64;
    /// The byte that a linker pads with, if not zero.
    const FILLER: u8;
    /// The start of a JavaScript frame among V8's builtins.
    const V8_PROLOGUE: &[u8];

    /// The instructions from `address` on. They end at an invalid one, or when the budget is spent.
    fn instructions<'a>(
        program: &'a Program<'a>,
        address: u64,
    ) -> impl Iterator<Item = Self::Instruction>;

    /// Moves on to the next instruction in memory: a call has returned, a branch was not taken.
    fn step(interpreter: &mut Self::Interpreter, state: &mut State<Self>, at: &Self::Instruction);

    /// Moves on to the target of a direct jump.
    fn take_branch(
        interpreter: &mut Self::Interpreter,
        state: &mut State<Self>,
        branch: &Self::Instruction,
    );

    /// Leaves what holds while a callee runs.
    fn enter_callee(state: &mut State<Self>) {
        state.clobber_by_call();
    }

    /// The state if `entry` is a function.
    fn state_at_entry(_: &Program, _entry: u64) -> State<Self> {
        State::entry()
    }

    /// Whether a compiler could have put `instruction` where `state` holds.
    fn is_expected(_state: &State<Self>, _instruction: &Self::Instruction) -> bool {
        true
    }

    /// Whether a function may start at this aligned address, after data.
    fn may_follow_data(_: &Program, _address: u64) -> bool {
        true
    }

    /// Where an indirect jump goes, if that is worth following.
    fn jump_target(state: &State<Self>, jump: &Self::Instruction) -> Value;

    /// The fixed address that an indirect call or jump takes its target from: a slot of the GOT.
    fn pointer_slot(program: &Program, branch: &Self::Instruction) -> Option<u64>;

    /// The bytes that a lazy PLT has pushed for the resolver, if `jump` ends its head, or else 0.
    fn pushed_by_plt(program: &Program, jump: &Self::Instruction, slot: u64) -> i32;

    /// An address that `instruction` puts in a register.
    fn taken_address(program: &Program, instruction: &Self::Instruction) -> Option<u64>;

    /// An address of data that `instruction` may refer to.
    fn mentioned_address(program: &Program, instruction: &Self::Instruction) -> Option<u64>;

    /// Whether it surely touches neither the stack pointer nor a callee-saved register.
    fn uses_only_scratch(instruction: &Self::Instruction) -> bool;

    /// Searches `code` for branches to `targets`, which is sorted.
    fn references(program: &Program, code: &[Range<u64>], targets: &[u64]) -> References;

    /// The one that starts at `address`.
    fn signal_trampoline(program: &Program, address: u64) -> Option<Trampoline>;

    /// Where the functions that `makecontext` starts return to.
    fn context_trampolines(program: &Program, code: Range<u64>) -> Vec<u64>;

    /// Rows that no trace finds. `libc` is the code in which a C library may be.
    fn corrections(
        program: &Program,
        gaps: &[Range<u64>],
        libc: &[Range<u64>],
    ) -> Vec<(Range<u64>, Rule)>;

    /// The instructions with which `__builtin_eh_return` turns to an exception's handler.
    fn switches_to_handlers(program: &Program) -> Vec<u64>;
}

//! The traits that describe an instruction set to the analysis.

use std::ops::Range;

use super::state::State;
use super::trampolines::Trampoline;
use super::unconfirmed::References;
use super::value::Value;
use crate::Arch;
use crate::rows::Rows;
use crate::rule::{Register, Rule};
use crate::synth::program::Program;

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// To the next instruction, or to the target of a conditional branch.
    Next,
    Call,
    Jump,
    IndirectJump,
    Return,
    /// Nowhere: the instruction traps.
    Trap,
}

/// A function whose address some code stores in memory.
pub struct StoredFunction {
    pub entry: u64,
    /// That code also rounds a pointer down to the alignment of a stack.
    pub aligns_stack: bool,
}

pub trait Instruction: Copy {
    fn ip(&self) -> u64;
    fn next_ip(&self) -> u64;
    fn flow(&self) -> Flow;
    /// Returns the target of a direct call, jump or branch.
    fn target(&self) -> Option<u64>;
    fn is_nop(&self) -> bool;
    fn is_system_call(&self) -> bool;
    /// Whether this is more likely data than an instruction of a user program.
    fn is_implausible(&self) -> bool;

    /// Returns the register that the address of the instruction's memory operand is based on.
    fn address_base(&self) -> Option<Register>;

    /// Returns whether a jump may skip the instruction's prefix. Any other overlap of instructions
    /// means that this isn't code.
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
    /// The caller-saved general registers.
    const SCRATCH: &[Register];
    /// The height of the stack at a function's entry.
    const ENTRY_HEIGHT: i32 = if Self::LINK.is_some() { 0 } else { 8 };
    /// Whether rules are based on the frame pointer even if the stack's height is known.
    const PREFERS_FRAME_POINTER: bool;

    /// Whether compilers write CFI that is only true at calls.
    const HAS_SYNCHRONOUS_CFI: bool = false;
    /// The register that holds the length of a scalable vector, in units of 8 bytes.
    const VECTOR_GRANULES: Option<Register> = None;

    const SYSTEM_CALL_NUMBER: Register;
    const FIRST_ARGUMENT: Register;
    /// Where a system call leaves its result.
    const RESULT: Register;
    /// `clone` and `clone3`.
    const CLONE_SYSTEM_CALLS: [u64; 2];
    /// `rt_sigreturn`, `exit` and `exit_group`.
    const FINAL_SYSTEM_CALLS: [u64; 3];

    const INSTRUCTION_ALIGNMENT: u64 = 1 << Self::ARCH.instruction_shift();
    /// The alignment that a function with no symbol must have to be found.
    const ENTRY_ALIGNMENT: u64;
    /// The byte, besides zero, that linkers pad with.
    const FILLER: u8;
    /// The start of a JavaScript frame among V8's builtins.
    const V8_PROLOGUE: &[u8];
    /// The jumps with which GHC's functions end. The first is the one to the garbage collector.
    const GHC_MARKS: &[&[u8]] = &[];

    /// Decodes instructions from `address` on, until one is invalid or the work budget is spent.
    fn instructions<'a>(
        program: &'a Program<'a>,
        address: u64,
    ) -> impl Iterator<Item = Self::Instruction>;

    /// Advances `state` to the next instruction in memory, as if a call has returned or a branch
    /// was not taken.
    fn step(interpreter: &mut Self::Interpreter, state: &mut State<Self>, at: &Self::Instruction);

    /// Advances `state` to the target of a direct jump.
    fn take_branch(
        interpreter: &mut Self::Interpreter,
        state: &mut State<Self>,
        branch: &Self::Instruction,
    );

    /// Reduces `state` to what is true while a callee runs.
    fn enter_callee(state: &mut State<Self>) {
        state.clobber_by_call();
    }

    /// Returns the initial state, assuming that `entry` starts a function.
    fn state_at_entry(_: &Program, _entry: u64) -> State<Self> {
        State::entry()
    }

    /// Returns whether a compiler could have emitted `instruction` in this `state`.
    fn is_expected(_state: &State<Self>, _instruction: &Self::Instruction) -> bool {
        true
    }

    /// Whether a function may start at this aligned address, after data.
    fn may_follow_data(_: &Program, _address: u64) -> bool {
        true
    }

    /// Returns whether `call` only jumps to a label, because the code there drops the return
    /// address. Retpolines do that, and so does code that reads its own pc.
    fn calls_label(program: &Program, call: &Self::Instruction) -> bool;

    /// Returns the value of the register through which an indirect call goes.
    fn call_target(state: &State<Self>, call: &Self::Instruction) -> Value;

    /// Returns whether a function's first bytes show that it moves the stack pointer. This is asked
    /// of many functions, so it must be quick.
    fn moves_stack_pointer(program: &Program, function: &Range<u64>) -> bool;

    /// Returns the functions with CFI that hold a retpoline. Unless `may_read_all`, it reads less
    /// code, and may miss some.
    fn retpoline_users(_: &Program, _may_read_all: bool) -> Vec<Range<u64>> {
        Vec::new()
    }

    /// Returns the target of an indirect jump, if that is worth following.
    fn jump_target(state: &State<Self>, jump: &Self::Instruction) -> Value;

    /// Returns the fixed address, usually a GOT slot, from which an indirect call or jump loads its
    /// target.
    fn pointer_slot(program: &Program, branch: &Self::Instruction) -> Option<u64>;

    /// Returns the bytes that a lazy PLT has pushed for the resolver if `jump` ends the PLT header,
    /// or else 0.
    fn pushed_by_plt(program: &Program, jump: &Self::Instruction, slot: u64) -> i32;

    /// Returns an address that `instruction` puts in a register.
    fn taken_address(program: &Program, instruction: &Self::Instruction) -> Option<u64>;

    /// Returns an address of data that `instruction` may refer to.
    fn mentioned_address(program: &Program, instruction: &Self::Instruction) -> Option<u64>;

    /// Returns whether the instruction is sure to use neither the stack pointer nor a callee-saved
    /// register.
    fn uses_only_scratch(instruction: &Self::Instruction) -> bool;

    /// Searches `code` for branches to `targets`, which is sorted.
    fn references(program: &Program, code: &[Range<u64>], targets: &[u64]) -> References;

    /// Searches `code` for instructions that have CFI and take the address of one of `targets`,
    /// which is sorted. Returns those targets.
    fn taken_by_described_code(program: &Program, code: &[Range<u64>], targets: &[u64])
    -> Vec<u64>;

    /// Searches `code` for the stores of addresses that pass `is_function`.
    fn stored_functions(
        _: &Program,
        _code: &[Range<u64>],
        _is_function: impl Fn(u64) -> bool,
    ) -> Vec<StoredFunction> {
        Vec::new()
    }

    /// Returns the rules for `code`, which is sorted and is GHC's.
    fn haskell_rules(_: &Program, _code: &[Range<u64>]) -> Rows {
        Rows::default()
    }

    /// Returns the signal trampoline that starts at `address`, if there is one.
    fn signal_trampoline(program: &Program, address: u64) -> Option<Trampoline>;

    /// Finds the trampolines that functions started by `makecontext` return to.
    fn context_trampolines(program: &Program, code: Range<u64>) -> Vec<u64>;

    /// Returns rows for special cases that tracing doesn't find. `libc` is the code that may
    /// contain a C library.
    fn corrections(
        program: &Program,
        gaps: &[Range<u64>],
        libc: &[Range<u64>],
    ) -> Vec<(Range<u64>, Rule)>;

    /// Returns the instructions with which `__builtin_eh_return` switches to an exception handler.
    fn switches_to_handlers(program: &Program) -> Vec<u64>;
}

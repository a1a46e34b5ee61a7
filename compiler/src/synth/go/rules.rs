//! Rules for Go functions: from their stack heights if compiled, from their code if hand-written.

use std::hash::Hash;
use std::ops::Range;

use ehbpf_gopclntab::GoFunction;
use foldhash::HashMap;

use super::morestack::StackGrowth;
use crate::rows::{Rows, RuleId};
use crate::rule::{Frame, Register, Rule, Source};
use crate::synth::analysis::epilogue::SymbolicState;
use crate::synth::analysis::instruction_set::{Flow, Instruction, InstructionSet};
use crate::synth::analysis::layout::{FrameLayout, Saves};
use crate::synth::analysis::state::{Role, State};
use crate::synth::analysis::trace::{TraceScope, Tracer};
use crate::synth::program::Program;

/// Go's calling conventions on one architecture.
pub trait GoConventions: InstructionSet {
    /// The properties that distinguish the frames of compiled functions.
    type Shape: Copy + Eq + Hash;

    /// The register in which a function keeps its return address while it calls `morestack`.
    const MORESTACK_LINK: Option<Register> = None;

    /// Calls `visit` with each range of a function and its shape, in order, based on the stack
    /// heights.
    fn shapes(program: &Program, function: &GoFunction, visit: impl FnMut(Range<u64>, Self::Shape));

    fn frame(shape: Self::Shape) -> Frame;

    /// Adjusts `frame` for the special way in which the runtime uses a function of this kind.
    fn adapt(frame: &mut Frame, kind: RuntimeRole);

    fn go_interpreter() -> Self::Interpreter {
        Self::Interpreter::default()
    }

    /// Executes an instruction of the runtime's assembly symbolically.
    fn step_symbols(symbols: &mut SymbolicState, instruction: &Self::Instruction);

    /// Returns the register that holds the target of an indirect jump.
    fn jump_register(jump: &Self::Instruction) -> Option<Register>;

    /// Returns the rule at `pc` for code that is about to resume a goroutine.
    fn resumption(program: &Program, pc: u64) -> Option<Frame>;
}

/// The special role, if any, that a function has in Go's runtime.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum RuntimeRole {
    Plain,
    Outermost,
    /// A signal handler made it look as if the interrupted instruction had called it.
    Injected,
    /// Switches to the thread's own stack, and never returns to the goroutine.
    LeavesGoroutine,
    /// Leaves the goroutine too, but is called by a function that has no frame yet.
    GrowsStack,
    /// Runs temporarily on the thread's own stack, during which the goroutine's stack may be moved.
    BorrowsStack,
    /// Loads a goroutine's stack pointer, and jumps to where it stopped.
    Resumes,
}

impl RuntimeRole {
    fn of(function: &GoFunction) -> Self {
        match function.name() {
            // Go's own tracebacks end here, but a signal frame follows.
            b"runtime.sigtramp" => Self::Plain,
            b"_rt0_amd64" | b"_rt0_amd64_linux" | b"_rt0_arm64_linux" => Self::Outermost,
            _ if function.is_top_frame() => Self::Outermost,
            b"runtime.asyncPreempt" | b"runtime.sigpanic" | b"runtime.sigpanic0" => Self::Injected,
            b"runtime.mcall" => Self::LeavesGoroutine,
            b"runtime.morestack" | b"runtime.morestack_noctxt" => Self::GrowsStack,
            b"runtime.systemstack" | b"runtime.asmcgocall" => Self::BorrowsStack,
            b"gogo" => Self::Resumes,
            _ => Self::Plain,
        }
    }
}

pub struct GoRules<'a, S: GoConventions> {
    program: &'a Program<'a>,
    tracer: Tracer<S>,
    /// The rows that come from stack heights.
    rows: Rows,
    /// The rows that come from tracing assembly. They take precedence.
    traced: Rows,
    by_shape: HashMap<(S::Shape, RuntimeRole), RuleId>,
    growth: StackGrowth,
}

impl<'a, S: GoConventions> GoRules<'a, S> {
    pub fn new(program: &'a Program<'a>) -> Self {
        Self {
            program,
            tracer: Tracer::new(S::go_interpreter()),
            rows: Rows::default(),
            traced: Rows::default(),
            by_shape: HashMap::default(),
            growth: StackGrowth::default(),
        }
    }

    /// Adds a function's rules. Functions must be added in order of address.
    pub fn add(&mut self, function: &GoFunction) {
        let kind = RuntimeRole::of(function);
        self.growth.note(function);
        let range = function.start()..function.end();
        if kind == RuntimeRole::Outermost {
            let rule = self.rows.intern(Rule::Outermost);
            return self.rows.push(range, rule, Source::Go);
        }
        if !function.writes_stack_pointer() {
            self.add_heights(function, kind);
        }
        if function.is_assembly() {
            match S::signal_trampoline(self.program, range.start) {
                Some(trampoline) => {
                    push(self.program, &mut self.traced, trampoline.bytes, trampoline.rule)
                }
                None => self.add_assembly(function, kind),
            }
        }
    }

    pub fn finish(mut self) -> Rows {
        if let Some(rows) = self.growth.rows::<S>(self.program, &self.rows) {
            self.traced.overlay(&rows);
        }
        self.rows.overlay(&self.traced);
        self.rows
    }

    fn add_heights(&mut self, function: &GoFunction, kind: RuntimeRole) {
        S::shapes(self.program, function, |range, shape| {
            let rule = self.by_shape.entry((shape, kind)).or_insert_with(|| {
                let mut frame = S::frame(shape);
                S::adapt(&mut frame, kind);
                let rule = Rule::Frame(frame);
                self.program.count_rule(&rule);
                self.rows.intern(rule)
            });
            self.rows.push(range, *rule, Source::Go);
        });
    }

    fn add_assembly(&mut self, function: &GoFunction, kind: RuntimeRole) {
        let (program, traced, growth) = (self.program, &mut self.traced, &mut self.growth);
        let range = function.start()..function.end();
        let is_systemstack = function.name() == b"runtime.systemstack";
        let scope = TraceScope::Within(range.clone());
        let Some(trace) = self.tracer.trace(program, range.start, &State::entry(), &scope) else {
            return;
        };
        self.tracer.replay(program, &trace, |instruction, state| {
            if is_systemstack && instruction.flow() == Flow::Call && state.height().is_none() {
                growth.borrowing_call.get_or_insert(instruction.ip());
            }
            if let Some(rule) = assembly_rule(program, kind, instruction, state) {
                let bytes = instruction.ip()..instruction.next_ip();
                if kind == RuntimeRole::GrowsStack && rule == Rule::Outermost {
                    growth.after_switch.push(bytes.clone());
                }
                push(program, traced, bytes, rule);
            }
        });
    }
}

fn push(program: &Program, rows: &mut Rows, range: Range<u64>, rule: Rule) {
    let known = rows.rules().len();
    let rule = rows.intern(rule);
    rows.rules()[known..].iter().for_each(|new| program.count_rule(new));
    rows.push(range, rule, Source::Go);
}

fn assembly_rule<S: GoConventions>(
    program: &Program,
    kind: RuntimeRole,
    instruction: &S::Instruction,
    state: &State<S>,
) -> Option<Rule> {
    let state = state.during(instruction);
    let has_moved = state.height().is_none() && state.role == Role::Callee;
    let saves = Saves::of(&state);
    // With a link register, the return address is lost a few instructions before the stack is
    // switched.
    let has_left = has_moved || (saves.is_none() && state.role == Role::Callee);
    let from_epilogue = || {
        let (symbols, exit) =
            SymbolicState::at_exit::<S>(program, instruction.ip(), S::step_symbols)?;
        let top = symbols.get(S::SP).filter(|_| exit.flow() == Flow::Return)?;
        Some(Rule::Frame(saves?.frame::<S>(top.plus(S::ENTRY_HEIGHT.into()).into_cfa())))
    };
    let from_state = || FrameLayout::of(&state).map(|layout| layout.rule::<S>());
    let mut rule = match kind {
        RuntimeRole::LeavesGoroutine | RuntimeRole::GrowsStack if has_left => Rule::Outermost,
        RuntimeRole::Resumes if has_left => {
            let mut frame = S::resumption(program, instruction.ip())?;
            // A new goroutine resumes at its function's first byte.
            frame.signal = true;
            Rule::Frame(frame)
        }
        // A frame pointer into the goroutine's stack goes stale when that is moved.
        RuntimeRole::BorrowsStack if has_moved => from_epilogue()?,
        _ => from_state().or_else(from_epilogue)?,
    };
    if let Rule::Frame(frame) = &mut rule {
        frame.switches_stack = has_left;
        S::adapt(frame, kind);
    }
    Some(rule)
}

//! Finds the state at every instruction that one entry point reaches.
//!
//! Jumps are certain, but the edge from a call to the next instruction is not: the callee may never
//! return. So each block remembers the last such edge on the way to it. When the code contradicts
//! itself, say by returning at the wrong height, that edge is cut and the trace starts again.
//! With no edge to blame, the entry point itself was wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use foldhash::HashSet;

use super::instruction_set::{Flow, Instruction, InstructionSet};
use super::jump_table::NearbyCode;
use super::noreturn::Callees;
use super::spared::SparedRegisters;
use super::state::{Role, State};
use crate::synth::program::Program;

const MAX_BLOCKS: usize = 1 << 16;
const MAX_ATTEMPTS: usize = 32;

/// Which code a trace follows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TraceScope {
    /// Code with no rule yet, from an address that is known to be an entry.
    Proved,
    /// Code with no rule yet, from an address that may not be an entry.
    Candidate,
    /// Any code, including code that has CFI.
    Audit,
    /// One function with known bounds, which needn't follow the C calling convention.
    Within(Range<u64>),
}

/// The edge from a call to the instruction after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CallEdge {
    pub call: u64,
    /// Whether the stack is aligned at the call, or `None` if its height isn't known.
    pub is_aligned: Option<bool>,
    /// The call is followed by no-ops, like the padding between functions.
    pub is_padded: bool,
}

/// The code can't run as the trace assumed. This holds the call edge to blame, if there is one.
pub(super) struct Contradiction(pub Option<CallEdge>);

/// How a block was first reached.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Arrival {
    Jump,
    Return,
}

/// Straight-line code that is entered only at its start.
pub(super) struct TraceBlock<S: InstructionSet> {
    state: State<S>,
    end: u64,
    /// The last call edge on the path by which the block was first reached.
    pub via: Option<CallEdge>,
    /// Whether that call edge leads directly to this block.
    follows_call: bool,
    is_jump_target: bool,
}

#[derive(Default)]
pub struct Trace<S: InstructionSet> {
    pub(super) blocks: BTreeMap<u64, TraceBlock<S>>,
    /// Targets of calls and of tail calls.
    pub callees: Vec<u64>,
    /// Some path ends in a way that only works at the height that was assumed.
    pub is_confirmed: bool,
    /// The code makes a call with the stack aligned, so it has built a frame of its own.
    pub has_aligned_call: bool,
    /// Some path leaves by a call, a trap or a jump that could not be followed.
    pub has_open_exit: bool,
    /// Some path ends in `ret`.
    pub returns: bool,
    /// Some path returns to the caller, or saves all of the caller's registers and switches stacks.
    pub serves_caller: bool,
    /// Some path leaves on another stack, with new values in all callee-saved registers.
    pub switches_context: bool,
    /// The code uses the caller's value of a callee-saved register, or leaves without restoring it.
    pub breaks_convention: bool,
    /// The jumps through a register whose targets aren't known.
    pub open_jumps: BTreeSet<u64>,
}

/// The state that all traces of one file share.
#[derive(Default)]
pub struct Tracer<S: InstructionSet> {
    pub(super) interpreter: S::Interpreter,
    pub(super) callees: Callees,
    pub(super) nearby_code: NearbyCode,
    pub(super) spared: SparedRegisters,
    /// The entries of the context switches that have been traced.
    pub(super) switches: HashSet<u64>,
}

/// One attempt at a trace.
pub(super) struct Attempt<'a, S: InstructionSet> {
    pub tracer: &'a mut Tracer<S>,
    pub program: &'a Program<'a>,
    pub entry: u64,
    pub scope: &'a TraceScope,
    pub cut_calls: &'a HashSet<u64>,
    pub trace: Trace<S>,
    pending: BTreeSet<u64>,
    /// The labels that were reached by a call, each with the address of that call.
    pub called_labels: BTreeMap<u64, u64>,
    /// The call edges yet to be followed. They come last, so that jumps, which are certain, set a
    /// block's state first.
    pub call_edges: BTreeMap<u64, (CallEdge, State<S>)>,
}

impl<S: InstructionSet> Tracer<S> {
    pub fn new(interpreter: S::Interpreter) -> Self {
        Self { interpreter, ..Self::default() }
    }

    /// Traces the code from `entry`. Returns `None` if it can't run from `state`.
    pub fn trace(
        &mut self,
        program: &Program,
        entry: u64,
        state: &State<S>,
        scope: &TraceScope,
    ) -> Option<Trace<S>> {
        let mut cut_calls = HashSet::default();
        let mut was_contradicted = false;
        for _ in 0..MAX_ATTEMPTS {
            let attempt = Attempt {
                tracer: self,
                program,
                entry,
                scope,
                cut_calls: &cut_calls,
                trace: Trace::default(),
                pending: BTreeSet::new(),
                called_labels: BTreeMap::new(),
                call_edges: BTreeMap::new(),
            };
            match attempt.run(state) {
                Ok(mut trace) => {
                    let uncut = cut_calls.len();
                    cut_calls.extend(trace.calls_into_padding());
                    if cut_calls.len() == uncut || matches!(scope, TraceScope::Within(_)) {
                        trace.has_aligned_call &= !was_contradicted;
                        self.switches.extend(trace.switches_context.then_some(entry));
                        return Some(trace);
                    }
                }
                Err(Contradiction(edge)) => {
                    // A misaligned call suggests that the height was already wrong, so its edge
                    // isn't to blame.
                    let edge = edge.filter(|e| e.is_aligned != Some(false) || e.is_padded)?;
                    cut_calls.insert(edge.call);
                    // Padding after a call is a sign of its own that the function ends there.
                    was_contradicted |= !edge.is_padded;
                }
            }
        }
        None
    }

    /// Calls `visit` with each instruction and the state before it, block by block in order.
    pub fn replay(
        &mut self,
        program: &Program,
        trace: &Trace<S>,
        mut visit: impl FnMut(&S::Instruction, &State<S>),
    ) {
        for (&start, block) in &trace.blocks {
            let mut state = block.state.clone();
            for instruction in S::instructions(program, start).take_while(|i| i.ip() < block.end) {
                if instruction.flow() == Flow::Call {
                    state.spared = self.spared.find(program, &state, &instruction);
                }
                visit(&instruction, &state);
                S::step(&mut self.interpreter, &mut state, &instruction);
            }
        }
    }
}

impl<S: InstructionSet> Trace<S> {
    /// Returns whether the code shows that the trace began at a function's entry. Code with a stack
    /// of its own, such as GHC's, makes C calls and tail calls too, but has no caller to return to.
    pub fn shows_function(&self) -> bool {
        self.serves_caller
            || (!self.breaks_convention && (self.is_confirmed || self.has_aligned_call))
    }

    /// Returns the end of the last block that starts before `limit`.
    pub fn end_before(&self, limit: u64) -> u64 {
        self.blocks.range(..limit).next_back().map_or(0, |(_, block)| block.end)
    }

    /// Returns the parts of `function` that the trace didn't reach.
    pub fn unreached(&self, function: &Range<u64>) -> Vec<Range<u64>> {
        let starts = [function.start].into_iter().chain(self.blocks.values().map(|b| b.end));
        let ends = self.blocks.keys().copied().chain([function.end]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|part| !part.is_empty()).collect()
    }

    /// Returns the calls that are followed by padding and then by code that nothing jumps to. That
    /// code must be the next function, so the call doesn't return.
    fn calls_into_padding(&self) -> impl Iterator<Item = u64> {
        let blocks = self.blocks.values();
        let edges = blocks.filter_map(|b| b.via.filter(|_| b.follows_call && !b.is_jump_target));
        edges.filter(|edge| edge.is_padded).map(|edge| edge.call)
    }
}

impl<S: InstructionSet> Attempt<'_, S> {
    fn run(mut self, state: &State<S>) -> Result<Trace<S>, Contradiction> {
        self.add_block(self.entry, state, None, Arrival::Jump)?;
        loop {
            if let Some(start) = self.pending.pop_first() {
                let block = &self.trace.blocks[&start];
                let end = self.run_block(start, block.state.clone(), block.via)?;
                self.trace.blocks.entry(start).and_modify(|b| b.end = end);
            } else if let Some((target, (edge, state))) = self.call_edges.pop_first() {
                self.follow_call_edge(target, &state, edge)?;
            } else {
                return Ok(self.trace);
            }
        }
    }

    fn follow_call_edge(
        &mut self,
        target: u64,
        state: &State<S>,
        edge: CallEdge,
    ) -> Result<(), Contradiction> {
        match self.trace.blocks.get_mut(&target) {
            Some(block) if disagree(&block.state, state) => {}
            Some(block) => {
                if block.state.join(state) {
                    self.pending.insert(target);
                }
            }
            None => self.add_block(target, state, Some(edge), Arrival::Return)?,
        }
        Ok(())
    }

    /// Propagates `state` to `target`, by a jump or by falling through.
    pub fn merge(
        &mut self,
        target: u64,
        state: &State<S>,
        via: Option<CallEdge>,
    ) -> Result<(), Contradiction> {
        let Some(block) = self.trace.blocks.get_mut(&target) else {
            return self.add_block(target, state, via, Arrival::Jump);
        };
        block.is_jump_target = true;
        if disagree(&block.state, state) && !matches!(self.scope, TraceScope::Within(_)) {
            // A call that doesn't return leaves its arguments on the stack, so suspect the path
            // with the larger height.
            let suspect = match block.follows_call || block.state.height() > state.height() {
                true => block.via.or(via),
                false => via.or(block.via),
            };
            let is_loop = block.via == via;
            if !is_loop || block.state.role != state.role {
                return Err(Contradiction(suspect));
            }
        }
        let has_changed = if block.state.role == state.role {
            block.state.join(state)
        } else {
            let was_callee = std::mem::replace(&mut block.state.role, Role::Callee) == Role::Callee;
            block.state.join(&State::unknown(Role::Callee)) || !was_callee
        };
        if has_changed {
            self.pending.insert(target);
        }
        Ok(())
    }

    fn add_block(
        &mut self,
        start: u64,
        state: &State<S>,
        via: Option<CallEdge>,
        arrival: Arrival,
    ) -> Result<(), Contradiction> {
        if self.trace.blocks.len() == MAX_BLOCKS {
            self.program.note_limit();
            return Err(Contradiction(None));
        }
        if !self.program.spend(8) {
            return Err(Contradiction(None));
        }
        // A block that ran over this address must now end here.
        if let Some((&earlier, block)) = self.trace.blocks.range(..start).next_back()
            && start < block.end
        {
            self.pending.insert(earlier);
        }
        let block = TraceBlock {
            state: state.clone(),
            end: start,
            via,
            follows_call: arrival == Arrival::Return,
            is_jump_target: arrival == Arrival::Jump,
        };
        self.trace.blocks.insert(start, block);
        self.pending.insert(start);
        Ok(())
    }

    /// Runs the block at `start` again, as a jump has split it.
    pub fn rerun(&mut self, start: u64) {
        self.pending.insert(start);
    }
}

/// Returns whether compiled code could not reach one address in both states.
fn disagree<S: InstructionSet>(a: &State<S>, b: &State<S>) -> bool {
    let heights_differ = a.height().zip(b.height()).is_some_and(|(a, b)| a != b);
    a.role != b.role || (heights_differ && !(a.has_frame_pointer() && b.has_frame_pointer()))
}

//! Finds the code that a function reaches by a jump through a register, while its frame is live.
//!
//! The targets of such a jump aren't known, but they lie in the holes that the function's trace
//! left. So each hole is traced with the frame that the function has at the jump. That is a proof
//! if the code then tears down exactly that frame, or joins code that is known to have it.

use std::ops::Range;

use foldhash::HashSet;

use super::discover::Discovery;
use super::instruction_set::{Flow, Instruction, InstructionSet};
use super::layout::{FrameLayout, evaluate_cfa};
use super::padding::skip_padding;
use super::state::{Role, State};
use super::trace::{Trace, TraceScope};
use super::value::{Base, Value};
use crate::rule::{Register, Rule};
use crate::synth::program::Program;

/// The most jumps of one candidate that are tried in order to confirm it.
const MAX_TRIED_JUMPS: usize = 4;

/// The jumps whose targets have yet to be looked for.
#[derive(Default)]
pub struct ComputedJumps<S: InstructionSet> {
    pending: Vec<ComputedJump<S>>,
    /// The end of each function's known code, with the heights that were tried there.
    tried: HashSet<(u64, Option<i32>)>,
}

struct ComputedJump<S: InstructionSet> {
    frame: State<S>,
    /// The part of the function's known code that has no other function's start in it.
    body: Range<u64>,
    /// The next function's start, at the latest.
    limit: u64,
}

impl<S: InstructionSet> ComputedJumps<S> {
    /// Adds `instruction` if it is one of the trace's open jumps, and has a live frame.
    pub fn add(
        &mut self,
        program: &Program,
        trace: &Trace<S>,
        instruction: &S::Instruction,
        state: &State<S>,
    ) {
        if instruction.flow() == Flow::Next || !trace.open_jumps.contains(&instruction.ip()) {
            return;
        }
        let frame = frame_after(instruction, state);
        let around = program.between_boundaries(instruction.ip());
        let start = trace.blocks.range(around.start..).next().map_or(around.end, |(&at, _)| at);
        let body = start..trace.end_before(around.end);
        if is_live(&frame) && self.tried.insert((body.end, frame.height())) {
            self.pending.push(ComputedJump { frame, body, limit: around.end });
        }
    }
}

/// Returns whether a function has built a frame, so that a jump from it is no tail call.
fn is_live<S: InstructionSet>(frame: &State<S>) -> bool {
    let has_frame = match frame.height() {
        Some(height) => height > S::ENTRY_HEIGHT,
        None => FrameLayout::of(frame).is_some(),
    };
    has_frame && frame.role == Role::Callee
}

/// Returns the state after a jump, without anything that isn't part of the frame. Another jump may
/// reach the same code with other values.
fn frame_after<S: InstructionSet>(jump: &S::Instruction, state: &State<S>) -> State<S> {
    let mut frame = State::unknown(state.role);
    frame.slots = state.slots.clone();
    // A function that realigns its stack with no frame pointer keeps the way back somewhere else.
    let is_realigned = state.height().is_none() && !state.has_frame_pointer();
    let leads_back = |value| is_realigned && matches!(value, Value::Stack(Base::Cfa, _));
    frame.slots.retain(|slot| matches!(slot.value, Value::Entry(_)) || leads_back(slot.value));
    for register in (0..S::UNKNOWN.as_ref().len() as u8).map(Register) {
        let is_kept = match state.get(register) {
            Value::Entry(of) => !state.has_saved(of),
            value if leads_back(value) => true,
            _ => register == S::SP || (register == S::FP && state.has_frame_pointer()),
        };
        if is_kept {
            frame.set(register, state.get(register));
        }
    }
    if jump.flow() == Flow::Return {
        frame.set(S::SP, frame.get(S::SP).plus(S::ENTRY_HEIGHT.into()));
    }
    frame
}

impl<S: InstructionSet> Discovery<'_, S> {
    /// Returns whether the code after one of a candidate's computed jumps tears down exactly the
    /// frame that the candidate has built, and returns. That confirms a function whose every path
    /// leads through such a jump.
    pub(super) fn has_case(&mut self, trace: &Trace<S>) -> bool {
        if trace.open_jumps.is_empty() || trace.breaks_convention {
            return false;
        }
        let (program, mut jumps) = (&self.program, Vec::new());
        self.tracer.replay(program, trace, |instruction, state| {
            if jumps.len() < MAX_TRIED_JUMPS && trace.open_jumps.contains(&instruction.ip()) {
                jumps.push((instruction.next_ip(), frame_after(instruction, state)));
            }
        });
        jumps.into_iter().filter(|(_, frame)| is_live(frame)).any(|(next, frame)| {
            let start = skip_padding::<S>(program, next, program.next_covered(next));
            let case = self.tracer.trace(program, start, &frame, &TraceScope::Candidate);
            case.is_some_and(|it| it.is_confirmed && it.serves_caller && !it.breaks_convention)
        })
    }

    /// Gives rules to the targets of the pending jumps, and adds what they call to `callees`.
    pub(super) fn follow_computed_jumps(&mut self, callees: &mut Vec<u64>) {
        while let Some(jump) = self.computed_jumps.pending.pop() {
            self.fill_holes(&jump, callees);
        }
    }

    fn fill_holes(&mut self, jump: &ComputedJump<S>, callees: &mut Vec<u64>) {
        let mut address = jump.body.start;
        while address < jump.limit && self.program.spend(1) {
            if let Some((end, _)) = self.program.claim_at(address) {
                address = end;
                continue;
            }
            let end = self.program.next_covered(address).min(jump.limit);
            let start = skip_padding::<S>(&self.program, address, end);
            if start >= end {
                address = end.max(address + 1);
            } else if let Some(trace) = self.trace_hole(jump, start..end) {
                // The loop goes on to any holes that this trace leaves.
                let pending = self.computed_jumps.pending.len();
                self.claim(&trace);
                let height = jump.frame.height();
                let added = self.computed_jumps.pending.split_off(pending).into_iter();
                self.computed_jumps
                    .pending
                    .extend(added.filter(|new| new.frame.height() != height));
                callees.extend(trace.callees);
                address = self.program.claim_at(start).map_or(end, |(end, _)| end);
            } else if start < jump.body.end {
                address = self.next_guess(start, end);
            } else {
                // This is the next function.
                return;
            }
        }
    }

    fn trace_hole(&mut self, jump: &ComputedJump<S>, hole: Range<u64>) -> Option<Trace<S>> {
        let (program, frame) = (&self.program, &jump.frame);
        let trace = self.tracer.trace(program, hole.start, frame, &TraceScope::Candidate)?;
        // Another function's frame may be as large, and hold other registers.
        if trace.breaks_convention {
            return None;
        }
        if trace.is_confirmed {
            return Some(trace);
        }
        // An interpreter's handler only jumps to the next one. It can't be a function of its own if
        // the frame is live on both sides of it.
        let mut only_dispatches = !trace.open_jumps.is_empty()
            && hole.end < jump.body.end
            && is_true_at(program, hole.end, frame);
        self.tracer.replay(program, &trace, |instruction, state| {
            only_dispatches &= !trace.open_jumps.contains(&instruction.ip())
                || frame_after(instruction, state).get(S::SP) == frame.get(S::SP);
        });
        only_dispatches.then_some(trace)
    }

    /// Returns whether `address` has the rule of a function's first instruction.
    pub(super) fn starts_function(&self, address: u64) -> bool {
        is_true_at(&self.program, address, &State::<S>::entry())
    }
}

/// Returns whether the rule at `address` finds the CFA of `state`.
fn is_true_at<S: InstructionSet>(program: &Program, address: u64, state: &State<S>) -> bool {
    matches!(program.rule_at(address), Some(Rule::Frame(frame))
        if evaluate_cfa(&frame.cfa, state, address) == Value::Stack(Base::Cfa, 0))
}

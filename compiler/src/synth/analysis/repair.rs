//! Repairs CFI that is only true at calls.
//!
//! On aarch64, LLVM up to 14 describes a prologue only at its end, and an epilogue not at all.
//! Later versions do the same when they optimize for size. LLVM may also outline a shared epilogue
//! into a function of its own.

use std::ops::Range;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::faults::{fault, plain_frame};
use super::instruction_set::{Flow, Instruction, InstructionSet};
use super::layout::FrameLayout;
use super::state::{Role, State};
use super::trace::{TraceScope, Tracer};
use super::value::Value;
use crate::compile::CallFrames;
use crate::elf::Image;
use crate::rows::{PackedRow, Rows};
use crate::rule::{Cfa, Frame, Rule, Source};
use crate::synth::program::Program;

/// Returns rules inferred from the code, for the instructions at which such CFI is wrong.
pub fn repair<S: InstructionSet>(image: &Image, cfi: &CallFrames) -> Rows {
    let mut rows = Rows::default();
    if !S::HAS_SYNCHRONOUS_CFI {
        return rows;
    }
    let at_entry = Frame::at_entry(S::ARCH).cfa;
    let suspects = never_leave_their_frames(cfi, &at_entry);
    let program = Program::new(image, cfi, suspects.clone());
    let mut tracer = Tracer::<S>::default();
    let (mut repaired, mut rules) = (Vec::new(), HashMap::default());
    let mut seen = HashSet::from_iter(suspects.iter().map(|function| function.start));
    for function in suspects {
        // The CFI may describe the frame before the prologue has built it. But a function's cold
        // part starts like that too, so the trace must then confirm the entry.
        let at_start = plain_frame::<S>(&program, function.start);
        let needs_proof = at_start.is_none_or(|frame| frame.cfa != at_entry);
        let mut pending = vec![(function.clone(), Rc::new(State::entry()))];
        while let Some((code, state)) = pending.pop() {
            let trace =
                tracer.trace(&program, code.start, &state, &TraceScope::Within(code.clone()));
            let Some(trace) = trace.filter(|t| t.is_confirmed || !needs_proof) else { continue };
            // Whatever is true at every call is also true in an exception landing pad.
            let mut at_calls = None::<State<S>>;
            tracer.replay(&program, &trace, |instruction, state| {
                let pc = instruction.ip();
                if instruction.flow() == Flow::Call && state.keeps_return_address() {
                    at_calls.get_or_insert_with(|| state.clone()).join(state);
                }
                if plain_frame::<S>(&program, pc).is_some_and(|f| fault(f, state, pc).is_some())
                    && state.role == Role::Callee
                    && let Some(layout) = FrameLayout::of(&state.during(instruction))
                {
                    let rule = rules.entry(layout).or_insert_with(|| {
                        let rule = layout.rule::<S>();
                        program.count_rule(&rule);
                        rows.intern(rule)
                    });
                    program.count_row();
                    repaired.push((pc..instruction.next_ip(), *rule));
                }
                let epilogue = shared_epilogue(&program, instruction, state);
                pending.extend(epilogue.filter(|(function, _)| seen.insert(function.start)));
            });
            if let Some(mut state) = at_calls.filter(|_| code == function) {
                state.clobber_by_call();
                let state = Rc::new(state);
                let unreached = trace.unreached(&function).into_iter();
                let exits = unreached.flat_map(|code| exits::<S>(&program, code, &function));
                let agrees = |exit: &Range<u64>| {
                    let frame = plain_frame::<S>(&program, exit.start);
                    frame.is_some_and(|frame| fault(frame, &*state, exit.start).is_none())
                };
                pending.extend(exits.filter(agrees).map(|exit| (exit, state.clone())));
            }
        }
    }
    repaired.sort_by_key(|(range, _)| range.start);
    repaired.into_iter().for_each(|(range, rule)| rows.push(range, rule, Source::Code));
    rows
}

/// Returns the runs of `code` that have no call or branch and end by leaving `function`. In code
/// that only an exception reaches, these hold the epilogues.
fn exits<S: InstructionSet>(
    program: &Program,
    code: Range<u64>,
    function: &Range<u64>,
) -> Vec<Range<u64>> {
    let (mut exits, mut start) = (Vec::new(), code.start);
    for instruction in S::instructions(program, code.start).take_while(|i| i.ip() < code.end) {
        let leaves = match (instruction.flow(), instruction.target()) {
            (Flow::Next, None) => continue,
            (Flow::Jump, Some(target)) => !function.contains(&target),
            (flow, _) => matches!(flow, Flow::Return | Flow::IndirectJump),
        };
        exits.extend(leaves.then_some(start..instruction.next_ip()));
        start = instruction.next_ip();
    }
    exits
}

/// Returns the functions whose CFI builds a frame and never tears it down. With exact CFI, only
/// functions that don't return look like this, so there are few.
fn never_leave_their_frames(cfi: &CallFrames, at_entry: &Cfa) -> Vec<Range<u64>> {
    let is_frameless = |rule: &Rule| matches!(rule, Rule::Frame(frame) if frame.cfa == *at_entry);
    let by_rule: Vec<bool> = cfi.rows.rules().iter().map(is_frameless).collect();
    let is_frameless = |row: &PackedRow| by_rule[row.rule.0 as usize];
    let (mut rest, mut free) = (cfi.rows.rows(), 0);
    let suspects = cfi.functions.iter().filter(|function| {
        if function.start < free {
            return false;
        }
        free = function.end;
        rest = &rest[rest.iter().take_while(|row| row.end <= function.start).count()..];
        let own = &rest[..rest.iter().take_while(|row| row.start < function.end).count()];
        let body = &own[own.iter().take_while(|row| is_frameless(row)).count()..];
        body.first().is_some_and(|row| row.source != Source::Go) && !body.iter().any(is_frameless)
    });
    suspects.cloned().collect()
}

/// If `jump` enters another function with a live frame, returns that function and the state there.
fn shared_epilogue<S: InstructionSet>(
    program: &Program,
    jump: &S::Instruction,
    state: &State<S>,
) -> Option<(Range<u64>, Rc<State<S>>)> {
    let target = jump.target().filter(|_| jump.flow() == Flow::Jump && !state.is_like_entry())?;
    let function = program.function_at(target);
    (function.start == target && !function.is_empty()).then(|| {
        // Other functions that share this epilogue may have saved the restored registers in other
        // slots.
        let mut shared = state.clone();
        let holder =
            |register| if register == S::PC { S::LINK.unwrap_or(register) } else { register };
        shared.slots.retain(
            |slot| matches!(slot.value, Value::Entry(r) if state.get(holder(r)) != slot.value),
        );
        (function, Rc::new(shared))
    })
}

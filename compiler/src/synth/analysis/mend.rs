//! Mends CFI that is only true at calls.
//!
//! For aarch64, LLVM up to 14, and later where it optimizes for size, describes a prologue only at
//! its end, and an epilogue not at all. It may also share an epilogue as a function of its own.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::faults::{fault, plain_frame};
use super::instruction_set::{Flow, Instruction, InstructionSet};
use super::layout::Layout;
use super::state::{Role, State};
use super::trace::{Scope, Tracer};
use super::value::Value;
use crate::compile::CallFrames;
use crate::elf::Image;
use crate::rows::{PackedRow, Rows};
use crate::rule::{Cfa, Rule, Source};
use crate::synth::program::Program;

/// Rules from the code, for the instructions of such functions at which the CFI is wrong.
pub fn mend<S: InstructionSet>(image: &Image, cfi: &CallFrames) -> Rows {
    let mut rows = Rows::default();
    if !S::HAS_SYNCHRONOUS_CFI {
        return rows;
    }
    let suspects = never_leave_their_frames::<S>(cfi);
    let program = Program::new(image, cfi, suspects.clone());
    let mut tracer = Tracer::<S>::default();
    let (mut mended, mut rules) = (Vec::new(), FxHashMap::default());
    let mut seen = FxHashSet::from_iter(suspects.iter().map(|function| function.start));
    for function in suspects {
        // The description may come before the prologue, but so does that of a function's cold part.
        let at_start = plain_frame::<S>(&program, function.start);
        let needs_proof = at_start.is_none_or(|frame| frame.cfa != cfa_at_entry::<S>());
        let mut pending = vec![(function, State::entry())];
        while let Some((function, state)) = pending.pop() {
            let (entry, scope) = (function.start, Scope::Within(function));
            let trace = tracer.trace(&program, entry, &state, &scope);
            let Some(trace) = trace.filter(|t| t.is_confirmed || !needs_proof) else { continue };
            tracer.replay(&program, &trace, |instruction, state| {
                let pc = instruction.ip();
                if plain_frame::<S>(&program, pc).is_some_and(|f| fault(f, state, pc).is_some())
                    && state.role == Role::Callee
                    && let Some(layout) = Layout::of(&state.during(instruction))
                {
                    let rule =
                        rules.entry(layout).or_insert_with(|| rows.intern(layout.rule::<S>()));
                    mended.push((pc..instruction.next_ip(), *rule));
                }
                let epilogue = shared_epilogue(&program, instruction, state);
                pending.extend(epilogue.filter(|(function, _)| seen.insert(function.start)));
            });
        }
    }
    mended.sort_by_key(|(range, _)| range.start);
    mended.into_iter().for_each(|(range, rule)| rows.push(range, rule, Source::Code));
    rows
}

fn cfa_at_entry<S: InstructionSet>() -> Cfa {
    Cfa::Offset(S::SP, S::ENTRY_HEIGHT.into())
}

/// The functions whose CFI builds a frame and never takes it down. If that is true, they don't
/// return, so a binary with exact CFI has few.
fn never_leave_their_frames<S: InstructionSet>(cfi: &CallFrames) -> Vec<Range<u64>> {
    let at_entry = cfa_at_entry::<S>();
    let is_frameless = |rule: &Rule| matches!(rule, Rule::Frame(frame) if frame.cfa == at_entry);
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

/// The function that `jump` enters with a live frame, and the state there.
fn shared_epilogue<S: InstructionSet>(
    program: &Program,
    jump: &S::Instruction,
    state: &State<S>,
) -> Option<(Range<u64>, State<S>)> {
    let target = jump.target().filter(|_| jump.flow() == Flow::Jump && !state.is_like_entry())?;
    let function = program.function_at(target);
    (function.start == target && !function.is_empty()).then(|| {
        // Other functions that end there may have had these registers in other slots.
        let mut shared = state.clone();
        let holder =
            |register| if register == S::PC { S::LINK.unwrap_or(register) } else { register };
        shared.slots.retain(
            |slot| matches!(slot.value, Value::Entry(r) if state.get(holder(r)) != slot.value),
        );
        (function, shared)
    })
}

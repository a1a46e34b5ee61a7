//! Gives rules to GHC's code, all of which runs in one frame of the C stack.
//!
//! The runtime's `StgRun` builds that frame and jumps into Haskell, which keeps its own return
//! addresses elsewhere. The stack pointer then moves only around a call of a C function.

use std::ops::Range;

use iced_x86::Mnemonic;

use super::decode::Instructions;
use super::step::Interpreter;
use super::{State, X86_64};
use crate::arch::x86_64::{CALLEE_SAVED, RSP};
use crate::rows::Rows;
use crate::rule::Source;
use crate::synth::analysis::instruction_set::{Flow, Instruction};
use crate::synth::analysis::layout::FrameLayout;
use crate::synth::analysis::state::Role;
use crate::synth::analysis::trace::{TraceScope, Tracer};
use crate::synth::analysis::value::Value;
use crate::synth::program::Program;
use crate::synth::subtract;

/// `sub rsp, 0x4000; mov [rax], rbx`, with which `StgRun` makes room for spilled registers.
const STG_RUN: &[u8] = b"\x48\x81\xec\x00\x40\x00\x00\x48\x89\x18";
/// `sub rsp, N` and `add rsp, N`, without their last byte.
const GROW: &[u8] = b"\x48\x83\xec";
const SHRINK: &[u8] = b"\x48\x83\xc4";
/// The most instructions from the start of a C call's preparation to its end.
const MAX_CALL_INSTRUCTIONS: usize = 64;
/// How much code before a call gets no rule, if the start of its preparation isn't found.
const MAX_CALL_BYTES: u64 = 256;

/// Returns rules for `code`, which is sorted. There are none unless `StgRun` is in the same file.
pub fn rules(program: &Program, code: &[Range<u64>]) -> Rows {
    let mut rows = Rows::default();
    let Some(frame) = (!code.is_empty()).then(|| frame_of_stg_run(program)).flatten() else {
        return rows;
    };
    let (mut in_calls, mut unknown) = (Vec::<(Range<u64>, FrameLayout)>::new(), Vec::new());
    for range in code {
        for start in program.memory.find(range.clone(), GROW) {
            if in_calls.last().is_none_or(|last| last.0.end <= start) {
                in_calls.extend(during_call(program, &frame, start..range.end).unwrap_or_default());
            }
        }
        for shrink in program.memory.find(range.clone(), SHRINK) {
            let index = in_calls.partition_point(|call| call.0.end <= shrink);
            if !in_calls.get(index).is_some_and(|call| call.0.contains(&shrink)) {
                unknown.push(shrink.saturating_sub(MAX_CALL_BYTES)..shrink + 4);
            }
        }
    }
    let mut holes = Vec::from_iter(in_calls.iter().map(|call| call.0.clone()).chain(unknown));
    holes.sort_by_key(|hole| hole.start);
    let usual = FrameLayout::of(&frame);
    let mut all = in_calls;
    all.extend(subtract(code, &holes).into_iter().filter_map(|range| Some((range, usual?))));
    all.sort_by_key(|row| row.0.start);
    let mut ids = foldhash::HashMap::default();
    for (range, layout) in all.into_iter().take_while(|_| program.spend(1)) {
        let id = *ids.entry(layout).or_insert_with(|| {
            let rule = layout.rule::<X86_64>();
            program.count_rule(&rule);
            rows.intern(rule)
        });
        program.count_row();
        rows.push(range, id, Source::Code);
    }
    rows
}

/// Returns the state in which `StgRun` jumps into Haskell, without what Haskell may change.
fn frame_of_stg_run(program: &Program) -> Option<State> {
    let code = program.image.headers.code().into_iter();
    let mut found = code.flat_map(|range| program.memory.find(range, STG_RUN));
    let function =
        found.find_map(|at| Some(program.function_at(at)).filter(|it| !it.is_empty()))?;
    let mut tracer = Tracer::<X86_64>::default();
    let scope = TraceScope::Within(function.clone());
    let trace = tracer.trace(program, function.start, &State::entry(), &scope)?;
    let mut frame = None;
    tracer.replay(program, &trace, |instruction, state| {
        if trace.open_jumps.contains(&instruction.ip())
            && CALLEE_SAVED.iter().all(|&register| state.has_saved(register))
        {
            let kept = frame.insert(State::unknown(Role::Callee));
            kept.set(RSP, state.get(RSP));
            kept.slots = state.slots.clone();
            kept.slots.retain(|slot| matches!(slot.value, Value::Entry(_)));
        }
    });
    frame.filter(|frame| frame.height().is_some())
}

/// Returns the layouts from the instruction after `code`'s first to the one that restores the stack
/// pointer, if that is straight-line code with a call.
fn during_call(
    program: &Program,
    frame: &State,
    code: Range<u64>,
) -> Option<Vec<(Range<u64>, FrameLayout)>> {
    let (mut state, mut interpreter) = (frame.clone(), Interpreter::default());
    let (mut rows, mut has_called) = (Vec::<(Range<u64>, FrameLayout)>::new(), false);
    for instruction in Instructions::at(program, code.start).take(MAX_CALL_INSTRUCTIONS) {
        let is_call = instruction.mnemonic() == Mnemonic::Call;
        let is_straight = instruction.flow() == Flow::Next && instruction.target().is_none();
        if !(is_call || is_straight) || instruction.next_ip() > code.end {
            return None;
        }
        has_called |= is_call;
        let layout = FrameLayout::of(&state)?;
        match rows.last_mut() {
            Some((last, same)) if *same == layout => last.end = instruction.next_ip(),
            _ => rows.push((instruction.ip()..instruction.next_ip(), layout)),
        }
        interpreter.step(&mut state, &instruction);
        if state.height()? <= frame.height()? {
            return (has_called && state.height() == frame.height()).then_some(rows);
        }
    }
    None
}

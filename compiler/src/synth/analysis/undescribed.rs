//! Replaces CFI that leaves out what a function does to the stack pointer, where that is cheap to
//! find.
//!
//! Assembly often has `.cfi_startproc` and no other directive, as in glibc's `swapcontext` and
//! `__mpn_addmul_1`. gcc describes the call in a retpoline, but not what undoes it.

use std::ops::Range;

use super::faults::{fault, plain_frame};
use super::instruction_set::{Instruction, InstructionSet};
use super::layout::{FrameLayout, evaluate_cfa};
use super::state::{Role, State};
use super::trace::{TraceScope, Tracer};
use super::value::{Base, Value};
use super::withdraw::always_failing;
use crate::rule::{Frame, Rule};
use crate::synth::CfiFault;
use crate::synth::program::Program;

/// Returns the rows that replace such CFI. Unless `may_read_all`, only retpolines are looked for.
pub fn undescribed_frames<S: InstructionSet>(
    program: &Program,
    tracer: &mut Tracer<S>,
    may_read_all: bool,
) -> Vec<(Range<u64>, Rule)> {
    let mut suspects = S::retpoline_users(program, may_read_all);
    if may_read_all {
        let frameless = program.functions_with_only(Rule::Frame(Frame::at_entry(S::ARCH)));
        suspects.extend(frameless.filter(|function| S::moves_stack_pointer(program, function)));
    }
    let mut rows = Vec::new();
    let at_entry = Frame::at_entry(S::ARCH);
    for function in suspects {
        if function.contains(&program.image.headers.entry)
            || plain_frame::<S>(program, function.start) != Some(&at_entry)
        {
            continue;
        }
        let scope = TraceScope::Within(function.clone());
        let Some(trace) = tracer.trace(program, function.start, &State::entry(), &scope) else {
            continue;
        };
        // An inlined retpoline is a subroutine inside the function.
        let mut inner = trace.callees.clone();
        inner.retain(|&callee| function.contains(&callee) && callee != function.start);
        inner.sort_unstable();
        inner.dedup();
        let mut correct = |instruction: &S::Instruction, state: &State<S>| {
            if let Some((rule, _)) = correction(program, instruction, state) {
                program.count_row();
                extend(program, &mut rows, instruction.ip()..instruction.next_ip(), rule);
            }
        };
        tracer.replay(program, &trace, &mut correct);
        for entry in inner {
            if let Some(trace) = tracer.trace(program, entry, &State::entry(), &scope) {
                tracer.replay(program, &trace, &mut correct);
            }
        }
    }
    rows
}

/// Returns a rule for `instruction`, unless its CFI is true in `state`. Also returns whether the CFI
/// misses the return address, and not just a saved register.
pub fn correction<S: InstructionSet>(
    program: &Program,
    instruction: &S::Instruction,
    state: &State<S>,
) -> Option<(Rule, bool)> {
    let pc = instruction.ip();
    let frame = plain_frame::<S>(program, pc).filter(|_| state.role == Role::Callee)?;
    let has_cfa = evaluate_cfa(&frame.cfa, state, pc) == Value::Stack(Base::Cfa, 0);
    let moves_caller = match fault(frame, state, pc).filter(|_| has_cfa) {
        None if has_cfa => return None,
        Some(CfiFault::Misplaced(register)) => register == S::PC,
        _ => true,
    };
    let rule = match FrameLayout::of(&state.during(instruction)) {
        Some(layout) => layout.rule::<S>(),
        None => always_failing::<S>(frame),
    };
    Some((rule, moves_caller))
}

fn extend(program: &Program, rows: &mut Vec<(Range<u64>, Rule)>, bytes: Range<u64>, rule: Rule) {
    match rows.last_mut() {
        Some((last, same)) if last.end == bytes.start && *same == rule => last.end = bytes.end,
        _ => rows.push(program.counted(bytes, rule)),
    }
}

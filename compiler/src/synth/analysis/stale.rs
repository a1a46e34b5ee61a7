//! Finds the parts of a `.debug_frame` that describe other code than the binary has.
//!
//! A post-link optimizer moves and rewrites functions. It updates `.eh_frame`, which exceptions
//! need, but may leave `.debug_frame` as it was.

use std::ops::Range;

use super::faults::{fault, plain_frame};
use super::instruction_set::{Flow, Instruction, InstructionSet};
use super::state::{Role, State};
use super::trace::{TraceScope, Tracer};
use crate::compile::CallFrames;
use crate::elf::Image;
use crate::rule::{Frame, Source};
use crate::synth::program::Program;
use crate::synth::{CfiFault, instructions, subtract};

/// About this many functions are decoded. The others are decoded only if one of these is wrong.
const SAMPLE: usize = 256;
/// If more than one function in this many is wrong, then none is trusted.
const STALE_SHARE: usize = 16;

/// Returns the code whose rows come from `.debug_frame` and must not be used, sorted.
pub fn stale_debug_frame<S: InstructionSet>(image: &Image, cfi: &CallFrames) -> Vec<Range<u64>> {
    // Go's code doesn't follow the C calling convention.
    if !cfi.has_debug_frame || image.is_go() {
        return Vec::new();
    }
    let rows = cfi.rows.rows().iter().filter(|row| row.source == Source::DebugFrame);
    let described: Vec<_> = rows.map(|row| row.start..row.end).collect();
    let mut functions = cfi.functions.clone();
    functions.retain(|f| cfi.rows.find(f.start).is_some_and(|r| r.source == Source::DebugFrame));

    let mut program = Program::new(image, cfi, instructions(image));
    program.set_boundaries(cfi.functions.iter().map(|f| f.start).collect(), Vec::new());
    let mut tracer = Tracer::<S>::default();
    let mut is_wrong = |function: &Range<u64>| is_contradicted(&program, &mut tracer, function);
    let total = functions.len();
    if functions.iter().step_by(total / SAMPLE + 1).any(&mut is_wrong) {
        functions.retain(|function| !is_wrong(function));
    }
    if (total - functions.len()) * STALE_SHARE > total {
        return described;
    }
    // This also drops the rest of an FDE whose start `.eh_frame` describes as a shorter function.
    subtract(&described, &functions)
}

/// Returns whether the code can't be the function that its FDE describes.
fn is_contradicted<S: InstructionSet>(
    program: &Program,
    tracer: &mut Tracer<S>,
    function: &Range<u64>,
) -> bool {
    if plain_frame::<S>(program, function.start) != Some(&Frame::at_entry(S::ARCH))
        || function.contains(&program.image.headers.entry)
    {
        return false;
    }
    let Some(trace) = tracer.trace(program, function.start, &State::entry(), &TraceScope::Audit)
    else {
        // A trace also fails when the budget is spent, which says nothing about the CFI.
        return program.spend(1);
    };
    let mut is_wrong = false;
    tracer.replay(program, &trace, |instruction, state| {
        let pc = instruction.ip();
        let is_described = !S::HAS_SYNCHRONOUS_CFI || instruction.flow() == Flow::Call;
        if is_described
            && state.role == Role::Callee
            && function.contains(&pc)
            && let Some(frame) = plain_frame::<S>(program, pc)
        {
            is_wrong |= match fault(frame, state, pc) {
                Some(CfiFault::Misplaced(register)) => register == S::PC,
                other => other.is_some(),
            };
        }
    });
    is_wrong
}

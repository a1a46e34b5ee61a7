//! Replaces one function's CFI wherever its code proves that wrong.

use std::ops::Range;

use super::faults::{is_entry_rule, visit_faults};
use super::instruction_set::{Instruction, InstructionSet};
use super::noreturn::Callees;
use super::padding::skip_padding;
use super::state::State;
use super::trace::{TraceScope, Tracer};
use super::undescribed::correction;
use crate::synth::audit::Correction;
use crate::synth::program::Program;

/// Returns the corrections for the code of one FDE. Besides the function at its start, that may hold
/// others, which hand-written CFI tends to forget.
pub fn corrections<S: InstructionSet>(program: &Program, fde: &Range<u64>) -> Vec<Correction> {
    let mut tracer = Tracer::<S> { callees: Callees::unread(), ..Tracer::default() };
    let (mut found, mut unreached) = (Vec::new(), vec![fde.clone()]);
    while let Some(part) = unreached.pop() {
        let entry = skip_padding::<S>(program, part.start, part.end);
        if entry == part.end || !program.spend(1) {
            continue;
        }
        // Where the CFI doesn't show a function's entry, only a return can.
        let is_described = entry == fde.start && is_entry_rule::<S>(program, entry);
        let trace = tracer.trace(program, entry, &State::entry(), &TraceScope::Audit);
        let trace = trace.filter(|trace| is_described || trace.serves_caller && trace.returns);
        let Some(trace) = trace else {
            let mut rest = S::instructions(program, entry).take_while(|it| it.ip() < part.end);
            let next = rest.find(|it| !it.falls_through()).map(|it| it.next_ip());
            unreached.extend(next.filter(|&next| next < part.end).map(|next| next..part.end));
            continue;
        };
        let rest = trace.unreached(&(entry..part.end)).into_iter();
        let inside = rest.map(|hole| hole.start.max(entry + 1)..hole.end.min(part.end));
        unreached.extend(inside.filter(|hole| !hole.is_empty()));

        let mut is_wrong = false;
        visit_faults(program, &mut tracer, &trace, |_, _| is_wrong = true);
        if !is_wrong {
            continue;
        }
        tracer.replay(program, &trace, |instruction, state| {
            let code = instruction.ip()..instruction.next_ip();
            if let Some((rule, moves_caller)) = correction(program, instruction, state)
                && let Some(wrong) = program.rule_at(code.start)
            {
                found.push(Correction { code, wrong: wrong.clone(), rule, moves_caller });
            }
        });
    }
    found.sort_by_key(|correction| correction.code.start);
    found.dedup_by_key(|correction| correction.code.start);
    found
}

//! Runs the chunks' BPF in the interpreter, and compares it with the table at both ends of every
//! row.

use super::synthetic::{StepResult, SyntheticState};
use super::{Fault, Finding};
use crate::chunk::{Chunks, Runner};
use crate::table::Table;
use crate::table::layout::RuleKind;
use ehbpf_ir::bpf::interpret;

/// Returns the mismatches. Each finding's `function` is the start of a row, which the caller
/// replaces with its function.
pub(super) fn check_chunks(table: &Table, chunks: &Chunks) -> Vec<Finding> {
    let runner = chunks.runner();
    let mut findings = Vec::new();
    let mut rows = table.ranges().peekable();
    let mut previous_end = None;
    while let Some((row, number)) = rows.next() {
        let gap_before = row.start.checked_sub(1).filter(|_| previous_end != Some(row.start));
        let gap_after = rows.peek().is_none_or(|next| next.0.start != row.end).then_some(row.end);
        previous_end = Some(row.end);
        let last = (row.end - 1 > row.start).then_some(row.end - 1);
        let ends = [gap_before, Some(row.start), last, gap_after].into_iter().flatten();
        let is_extended = table.words()[number as usize].kind() == RuleKind::Extended;
        let inside = is_extended.then(|| SyntheticState::for_expression(table.arch(), row.clone()));

        let lookups = ends.map(|address| (address, compare_lookup(table, &runner, address)));
        let steps = inside
            .into_iter()
            .flatten()
            .map(|input| (input.address, compare_step(table, &runner, &input)));
        findings.extend(lookups.chain(steps).find_map(|(address, difference)| {
            let message =
                difference.unwrap_or_else(|fault| Some(format!("the chunk faults: {fault}")))?;
            Some(Finding { fault: Fault::Chunk, function: row.start, address, message })
        }));
    }
    findings
}

type Mismatch = Result<Option<String>, interpret::Trap>;

fn compare_lookup(table: &Table, runner: &Runner, address: u64) -> Mismatch {
    let (got, expected) = (runner.word_at(address)?.0, table.word_at(address).0);
    Ok((got != expected)
        .then(|| format!("the chunk finds the rule {got:#x} in place of {expected:#x}")))
}

fn compare_step(table: &Table, runner: &Runner, input: &SyntheticState) -> Mismatch {
    let mut registers = input.registers;
    let mut read = |address| Some(input.memory(address));
    // A frame that a chunk declines goes to the table walker.
    let Some(result) =
        runner.step(input.address, SyntheticState::BIAS, &mut registers, &mut read)?
    else {
        return Ok(None);
    };
    let (got, expected) = (StepResult::of(result, &registers), input.step(table));
    Ok((got != expected)
        .then(|| format!("the chunk gives {}", got.difference(table.arch(), &expected))))
}

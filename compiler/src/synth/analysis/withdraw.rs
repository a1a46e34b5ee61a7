//! Makes CFI unusable where it is wrong and the code proves no other rule.

use std::collections::BTreeMap;
use std::ops::Range;

use super::instruction_set::{Instruction, InstructionSet};
use crate::expression::{BinaryOp, Expression, Op};
use crate::rule::{Frame, RegisterRule, Rule};
use crate::synth::program::Program;

const MAX_INSTRUCTIONS: usize = 128;

/// Returns a rule that always fails, so a walk ends here as incomplete. The rest of `frame` is kept
/// for `dump`.
pub fn always_failing<S: InstructionSet>(frame: &Frame) -> Rule {
    let no_value = Expression(vec![Op::Const(0), Op::Const(0), Op::Binary(BinaryOp::Div)]);
    Rule::Frame(frame.clone().with(S::SP, RegisterRule::Value(no_value)))
}

/// Returns failing rules for the instructions from `start` to the exits of its function.
pub fn until_exit<S: InstructionSet>(program: &Program, start: u64) -> Vec<(Range<u64>, Rule)> {
    let function = program.function_at(start);
    let (mut ends, mut pending) = (BTreeMap::new(), vec![start]);
    while let Some(address) = pending.pop().filter(|_| ends.len() < MAX_INSTRUCTIONS) {
        if function.contains(&address)
            && !ends.contains_key(&address)
            && let Some(instruction) = S::instructions(program, address).next()
        {
            ends.insert(address, instruction.next_ip());
            pending.extend(instruction.target());
            pending.extend(instruction.falls_through().then(|| instruction.next_ip()));
        }
    }
    let rows = ends.into_iter().filter_map(|(start, end)| match program.rule_at(start)? {
        Rule::Frame(frame) => Some(program.counted(start..end, always_failing::<S>(frame))),
        _ => None,
    });
    rows.collect()
}

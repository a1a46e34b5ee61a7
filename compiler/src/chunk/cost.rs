//! The cost model. A cost is an upper bound on both the instructions in a piece of code and those
//! that the verifier processes for it. `verifier-tests` checks it against stock kernels.

use crate::Table;
use crate::expression::{BinaryOp, Op};
use crate::layout::{RuleWord, step};

/// The largest cost of one chunk. The verifier's limit is a million instructions. We allow
/// ourselves half of that, and the driver needs a share.
pub const VERIFIER_BUDGET: usize = 400_000;
/// The part of the budget that extended rules may use. Any beyond it are left to the table walker.
pub(super) const RECORD_BUDGET: usize = VERIFIER_BUDGET / 2;
/// The most instructions in one function. A jump offset has 16 bits, and `bpf_jit_harden` can turn
/// one instruction into three.
pub(super) const FUNCTION_INSTRUCTIONS: usize = i16::MAX as usize / 3;

/// The cost of a row: a comparison, a jump to the leaf, and the leaf.
pub(super) const ROW: usize = 5;
/// The most rows in one tree. Each leaf takes up to two instructions, and each distinct rule three.
pub(super) const TREE_ROWS: usize = FUNCTION_INSTRUCTIONS / 5;

const RECORD: usize = 40;
const STEP: usize = 40;

/// Returns the cost of an extended rule, or `None` if it has a loop or doesn't fit in one function.
pub(super) fn record(table: &Table, word: RuleWord) -> Option<usize> {
    let (_, steps) = table.record(word)?;
    let mut cost = RECORD + STEP * steps.len();
    for step in steps.iter().filter(|step| step.kind == step::RUN) {
        for (at, op) in table.bytecode(step)?.0.into_iter().enumerate() {
            cost += match op {
                Op::Branch(target) if usize::from(target) <= at => return None,
                // The expression's stack is spilled at the branch and reloaded at its target.
                Op::Branch(_) => 100,
                Op::Load(_) | Op::Binary(BinaryOp::Div) => 24,
                _ => 16,
            };
        }
    }
    Some(cost).filter(|&cost| cost <= FUNCTION_INSTRUCTIONS)
}

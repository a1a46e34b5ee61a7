//! Finds the direct calls and jumps to a few addresses.

use std::ops::Range;

use super::decode::search;
use super::instruction::{Instruction, Operation};
use crate::synth::analysis::References;
use crate::synth::program::Program;

/// Searches `code` for branches to `targets`, which is sorted. Conditional branches count only if
/// they come from code that has CFI.
pub fn references(program: &Program, code: &[Range<u64>], targets: &[u64]) -> References {
    const BRANCH_CLASS: (u32, u32) = (0x1400_0000, 0x1c00_0000);
    let mut found = References::default();
    let mut note = |branch: Instruction, _: &[[u8; 4]]| {
        let (set, target) = match branch.operation {
            Operation::Call(target) => (&mut found.called, target),
            Operation::Jump(target) => (&mut found.jumped_to, target),
            Operation::Branch(target, _) if program.gap_at(branch.address).is_none() => {
                (&mut found.jumped_to, target)
            }
            _ => return,
        };
        if targets.binary_search(&target).is_ok() {
            set.insert(target);
        }
    };
    code.iter().for_each(|range| search(program, range, BRANCH_CLASS, &mut note));
    found
}

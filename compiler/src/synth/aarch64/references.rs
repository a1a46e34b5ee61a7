//! Finds the references to a few addresses.

use std::ops::Range;

use super::addresses::made_by;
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

/// Searches `code` for an `adr` or `add` that has CFI and makes the address of one of `targets`,
/// which is sorted.
pub fn taken_by_described_code(
    program: &Program,
    code: &[Range<u64>],
    targets: &[u64],
) -> Vec<u64> {
    const ADR: (u32, u32) = (0x1000_0000, 0x9f00_0000);
    const ADD_IMMEDIATE: (u32, u32) = (0x9100_0000, 0xffc0_0000);
    let mut taken = Vec::new();
    let mut note = |instruction: Instruction, _: &[[u8; 4]]| {
        if program.gap_at(instruction.address).is_none() {
            let address = made_by(program, &instruction);
            taken.extend(address.filter(|address| targets.binary_search(address).is_ok()));
        }
    };
    for range in code {
        search(program, range, ADR, &mut note);
        search(program, range, ADD_IMMEDIATE, &mut note);
    }
    taken
}

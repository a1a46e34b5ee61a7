//! A linear sweep of a function. It may decode data as code, so it never finds an exit by itself:
//! it only confirms the addresses that jump tables and calls suggest.

use foldhash::HashSet;

use super::extents::Extent;
use crate::synth::analysis::instruction_set::{Flow, Instruction, InstructionSet};
use crate::synth::program::Program;

#[derive(Default)]
pub struct FunctionSweep {
    /// The addresses of its instructions.
    pub starts: HashSet<u64>,
    /// The addresses that they mention, other than to branch there.
    pub mentioned: HashSet<u64>,
    /// The instructions that nothing falls through to, ignoring padding.
    pub after_jumps: Vec<u64>,
    /// Each direct call's address and target.
    pub calls: Vec<(u64, u64)>,
    /// Nothing suggests that the function contains data: every byte is part of a plausible
    /// instruction, every branch lands on one, and no instruction refers to an address inside it.
    pub is_all_code: bool,
}

impl FunctionSweep {
    pub fn of<S: InstructionSet>(program: &Program, function: Extent) -> Self {
        let (mut sweep, mut targets) = (Self::default(), Vec::new());
        let (mut end, mut is_plausible, mut is_cut_off) = (function.start, true, false);
        for instruction in S::instructions(program, end).take_while(|i| i.ip() < function.end) {
            let (address, flow) = (instruction.ip(), instruction.flow());
            sweep.starts.insert(address);
            sweep.mentioned.extend(S::mentioned_address(program, &instruction));
            targets.extend(instruction.target().filter(|&target| function.contains(target)));
            if flow == Flow::Call {
                sweep.calls.extend(instruction.target().map(|target| (address, target)));
            }
            if !instruction.is_nop() {
                sweep.after_jumps.extend(is_cut_off.then_some(address));
                is_cut_off = !instruction.falls_through();
            }
            is_plausible &= !instruction.is_implausible();
            end = instruction.next_ip();
        }
        let is_inside = |&address: &u64| address != function.start && function.contains(address);
        sweep.is_all_code = is_plausible
            && end == function.end
            && targets.iter().all(|target| sweep.starts.contains(target))
            && !sweep.mentioned.iter().any(is_inside);
        sweep
    }
}

//! A first, linear sweep of the gaps. It may decode data as code, so its results are only hints.

use std::ops::Range;

use super::instruction_set::{Flow, Instruction, InstructionSet};
use super::trampolines::Trampoline;
use crate::synth::program::Program;

const V8_LEAST_PROLOGUES: usize = 32;
const V8_LEAST_BYTES: u64 = 128 << 10;
/// A larger gap holds other code too.
const V8_MOST_BYTES: u64 = 8 << 20;

#[derive(Default)]
pub struct GapSweep {
    /// Targets of direct calls.
    pub called: Vec<u64>,
    /// Addresses in gaps that are loaded into a register.
    pub taken: Vec<u64>,
    pub signal_trampolines: Vec<Trampoline>,
}

impl GapSweep {
    pub fn add<S: InstructionSet>(&mut self, program: &Program, gap: &Range<u64>) {
        let mut address = gap.start;
        while address < gap.end && program.spend(1) {
            let mut may_start = true;
            for instruction in S::instructions(program, address).take_while(|i| i.ip() < gap.end) {
                if may_start && let Some(trampoline) = S::signal_trampoline(program, address) {
                    program.count_rule(&trampoline.rule);
                    self.signal_trampolines.push(trampoline);
                }
                let taken = S::taken_address(program, &instruction);
                self.taken.extend(taken.filter(|&at| program.gap_at(at).is_some()));
                let flow = instruction.flow();
                let is_in_gap = || instruction.target().is_some_and(|to| gap.contains(&to));
                if flow == Flow::Call && !(is_in_gap() && S::calls_label(program, &instruction)) {
                    self.called.extend(instruction.target());
                }
                may_start = flow != Flow::Next || instruction.is_nop();
                address = instruction.next_ip();
            }
            address += S::INSTRUCTION_ALIGNMENT;
        }
    }
}

/// Returns whether a gap holds V8's builtins. They jump to each other with live frames, which
/// defeats tracing, but they keep a frame pointer.
pub fn holds_v8_builtins<S: InstructionSet>(program: &Program, gap: &Range<u64>) -> bool {
    (V8_LEAST_BYTES..=V8_MOST_BYTES).contains(&(gap.end - gap.start))
        && program.memory.find(gap.clone(), S::V8_PROLOGUE).len() >= V8_LEAST_PROLOGUES
}

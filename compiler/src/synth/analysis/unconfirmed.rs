//! Decides on candidate entries whose own code neither confirms nor contradicts that they are
//! functions.

use std::ops::Range;

use foldhash::HashSet;

use super::discover::Discovery;
use super::instruction_set::{Flow, Instruction, InstructionSet};
use crate::synth::program::Program;

/// The direct calls and jumps to some addresses. Bytes that only look like a branch count too.
#[derive(Default)]
pub struct References {
    pub called: HashSet<u64>,
    pub jumped_to: HashSet<u64>,
}

pub struct Unconfirmed {
    pub entry: u64,
    /// The code has no way out.
    pub only_loops: bool,
}

impl<S: InstructionSet> Discovery<'_, S> {
    /// Accepts the candidates that something calls. It also accepts endless loops that have a
    /// symbol, and thunks whose address is taken, if nothing jumps to them. `symbols` and `taken`
    /// are sorted.
    pub(super) fn settle_unconfirmed(
        &mut self,
        code: &[Range<u64>],
        symbols: &[u64],
        taken: &[u64],
    ) {
        let mut candidates = std::mem::take(&mut self.unconfirmed);
        let is_symbol = |entry: u64| symbols.binary_search(&entry).is_ok();
        candidates.retain(|&Unconfirmed { entry, .. }| {
            self.program.claim_at(entry).is_none()
                && (is_symbol(entry) || entry.is_multiple_of(S::ENTRY_ALIGNMENT))
        });
        if candidates.is_empty() {
            return;
        }
        candidates.sort_unstable_by_key(|candidate| candidate.entry);
        let entries: Vec<u64> = candidates.iter().map(|candidate| candidate.entry).collect();
        let found = S::references(&self.program, code, &entries);
        for Unconfirmed { entry, only_loops } in candidates {
            let looks_like_function = (only_loops && is_symbol(entry))
                || (taken.binary_search(&entry).is_ok() && is_thunk::<S>(&self.program, entry));
            if found.called.contains(&entry)
                || (looks_like_function && !found.jumped_to.contains(&entry))
            {
                self.accept_callees(vec![entry]);
            }
        }
    }
}

/// Returns whether the code is a thunk: a few instructions on the arguments, and then an indirect
/// jump. An interpreter's handler, which is entered with a live frame, would use the stack or a
/// callee-saved register.
fn is_thunk<S: InstructionSet>(program: &Program, entry: u64) -> bool {
    const MAX_INSTRUCTIONS: usize = 6;
    let instructions = S::instructions(program, entry).take(MAX_INSTRUCTIONS);
    let mut flows = instructions.take_while(S::uses_only_scratch).map(|i| (i.flow(), i.target()));
    flows.find(|&step| step != (Flow::Next, None)) == Some((Flow::IndirectJump, None))
}

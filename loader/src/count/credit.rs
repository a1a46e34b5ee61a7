//! Adds the values that arrive separately from their stacks: time off CPU, bytes not freed, and
//! hits with no stack.

use ehbpf_compiler::Incomplete;
use ehbpf_runtime::layout::Sum;

use super::{KnownStack, SampleCounter};

impl SampleCounter {
    /// Adds `sum` to the stack with this hash, or keeps it for later if that stack has yet to
    /// arrive.
    pub(super) fn credit(&mut self, hash: u64, sum: Sum, time: u64) {
        match self.find(hash) {
            Some(known) => self.count(known, sum, time),
            None => self.early_credits.push((hash, sum, time)),
        }
    }

    /// Adds the outstanding weights, each with its stack's hash, and the credits that were kept for
    /// later. Every snapshot must have been walked.
    pub fn add_final_weights(&mut self, owed: Vec<(u64, u64)>, time: u64) {
        let owed = owed.into_iter().map(|(hash, weight)| (hash, Sum { samples: 0, weight }, time));
        for (hash, sum, time) in std::mem::take(&mut self.early_credits).into_iter().chain(owed) {
            let known = self.find(hash).unwrap_or_else(|| self.without_stack(0));
            self.count(known, sum, time);
        }
    }

    /// Adds, for each probe, the hits for which BPF had no room to record a stack.
    pub fn add_unattributed(&mut self, sums: impl Iterator<Item = Sum>) {
        for (probe, sum) in sums.enumerate().filter(|(_, sum)| sum.samples > 0 || sum.weight > 0) {
            let known = self.without_stack(probe);
            self.count(known, sum, self.profile_start);
            self.totals.in_kernel += sum.samples;
        }
    }

    fn without_stack(&mut self, probe: usize) -> KnownStack {
        let frame = self.probe_frames.get(probe).copied();
        let stack = self.profile.stack(frame.as_slice(), Some(Incomplete::NoRoom.token()));
        let sample = self.labels.sample_of_unknown_thread(&mut self.profile, stack);
        KnownStack { sample, user_frames: 0, incomplete: Some(Incomplete::NoRoom) }
    }
}

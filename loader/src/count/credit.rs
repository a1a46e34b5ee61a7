//! Values that come apart from their stacks: time off CPU, bytes not freed, and hits with no stack.

use ehbpf_compiler::Incomplete;
use ehbpf_runtime::layout::Sum;

use super::{Counter, KnownStack};

impl Counter {
    /// Adds to the stack or snapshot with this hash.
    pub(super) fn credit(&mut self, hash: u64, sum: Sum, time: u64) {
        match self.find(hash) {
            Some(known) => self.count(known, sum, time),
            None => self.early_credits.push((hash, sum, time)),
        }
    }

    /// Adds the last weights, by hash, once every snapshot has been walked.
    pub fn settle(&mut self, owed: Vec<(u64, u64)>, time: u64) {
        let owed = owed.into_iter().map(|(hash, weight)| (hash, Sum { samples: 0, weight }, time));
        for (hash, sum, time) in std::mem::take(&mut self.early_credits).into_iter().chain(owed) {
            let known = self.find(hash).unwrap_or_else(|| self.without_stack(0));
            self.count(known, sum, time);
        }
    }

    /// By probe, what BPF had no room for.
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

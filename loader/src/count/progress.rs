//! The figures of a recording that is still going on.

use super::SampleCounter;

#[derive(Default)]
pub struct Progress {
    pub whole: u64,
    pub incomplete: u64,
    pub lost: u64,
    /// Samples that wait for a table.
    pub waiting: u64,
    /// How many tables are being compiled.
    pub compiling: u64,
}

impl SampleCounter {
    /// Returns the figures so far. `in_kernel` has each hash that BPF is counting, with its samples
    /// so far.
    pub fn progress(&self, in_kernel: impl Iterator<Item = (u64, u64)>) -> Progress {
        let mut progress = Progress {
            whole: self.totals.complete,
            incomplete: self.totals.incomplete.values().sum(),
            lost: self.totals.lost,
            ..Progress::default()
        };
        for (hash, samples) in in_kernel {
            // The stack of an unknown hash is still in the ring buffer.
            match self.find(hash).map(|known| known.incomplete) {
                Some(None) => progress.whole += samples,
                Some(Some(_)) => progress.incomplete += samples,
                None => {}
            }
        }
        progress
    }
}

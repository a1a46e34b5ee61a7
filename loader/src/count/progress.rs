//! The figures of a recording that is still going on.

use super::Counter;

#[derive(Default)]
pub struct Progress {
    pub whole: u64,
    pub incomplete: u64,
    pub lost: u64,
    /// Samples that wait for a table.
    pub waiting: u64,
    /// Tables.
    pub compiling: u64,
}

impl Counter {
    /// `in_kernel` is each hash that BPF is counting, and its samples so far.
    pub fn progress(&self, in_kernel: impl Iterator<Item = (u64, u64)>) -> Progress {
        let mut progress = Progress {
            whole: self.totals.complete,
            incomplete: self.totals.incomplete.values().sum(),
            lost: self.totals.lost,
            ..Progress::default()
        };
        for (hash, samples) in in_kernel {
            // An unknown one is still in the ring.
            match self.find(hash).map(|known| known.incomplete) {
                Some(None) => progress.whole += samples,
                Some(Some(_)) => progress.incomplete += samples,
                None => {}
            }
        }
        progress
    }
}

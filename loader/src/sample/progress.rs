//! The figures of a recording that is still going on.

use super::Collector;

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

impl Collector {
    /// `in_kernel` is each hash that BPF is counting, and its samples so far.
    pub fn progress(&self, in_kernel: impl Iterator<Item = (u64, u64)>) -> Progress {
        let mut progress = Progress {
            whole: self.stats.complete,
            incomplete: self.stats.incomplete.values().sum(),
            lost: self.stats.lost,
            waiting: self.waiting.len() as u64,
            compiling: 0,
        };
        for (hash, samples) in in_kernel {
            // An unknown one is still in the ring.
            match self.counted(hash).map(|counted| counted.incomplete) {
                Some(None) => progress.whole += samples,
                Some(Some(_)) => progress.incomplete += samples,
                None => {}
            }
        }
        progress
    }
}

//! When a recording compiles and publishes binaries, and how long it keeps them.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadPolicy {
    /// Binaries are compiled and mappings are published before a sample needs them.
    Eager,
    /// That work waits until a sample needs it, since most of a machine's processes are never
    /// sampled.
    OnDemand,
    /// Like `OnDemand`, for a recording that runs indefinitely at a low rate. It wakes as seldom as
    /// it can, and keeps its peak memory low.
    Continuous,
}

impl LoadPolicy {
    /// Returns the time between sweeps. A continuous recording also leaves perf's records unread
    /// for up to this long.
    pub fn sweep_interval(self) -> Duration {
        Duration::from_secs(if self == Self::Continuous { 5 } else { 1 })
    }

    /// Returns how often the ring is read while BPF guesses at JIT code. A guess wakes nobody, and
    /// should be checked while its code is still there.
    pub fn guess_interval(self) -> Duration {
        Duration::from_millis(if self == Self::Continuous { 200 } else { 10 })
    }

    /// Returns how many instructions may be decoded between two sweeps to find where one process's
    /// unnamed JIT functions start.
    pub fn function_search_limit(self) -> u64 {
        if self == Self::Continuous { 16 << 10 } else { 512 << 10 }
    }

    /// Returns how many sweeps an idle binary is kept for. A build runs the same few programs again
    /// and again, and a job that runs every few minutes should find its tables still loaded.
    pub fn idle_sweeps(self) -> u32 {
        if self == Self::Continuous { 72 } else { 10 }
    }

    /// Returns how many large files may be compiled at once. Each takes tens of megabytes
    /// meanwhile.
    pub fn large_compiles(self) -> usize {
        if self == Self::Continuous { 1 } else { 2 }
    }
}

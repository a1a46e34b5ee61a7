//! How far ahead of its samples a recording works.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// Binaries are compiled and mappings published before a sample asks for them.
    Eager,
    /// Only once one does, since most of a machine's processes get no sample.
    OnDemand,
    /// Like `OnDemand`, but for ever and at a low rate. It wakes as seldom as it can, and keeps its
    /// peak of memory low.
    Continuous,
}

impl Pace {
    /// A continuous recording leaves perf's records unread for up to this long too.
    pub fn sweep_interval(self) -> Duration {
        Duration::from_secs(if self == Self::Continuous { 5 } else { 1 })
    }

    /// How many sweeps an idle binary is kept for. A compiler's driver runs the same few programs
    /// again and again, and a job that runs every few minutes should find its tables still there.
    pub fn idle_sweeps(self) -> u32 {
        if self == Self::Continuous { 72 } else { 10 }
    }

    /// How many large files are compiled at once. Each takes tens of megabytes meanwhile.
    pub fn large_compiles(self) -> usize {
        if self == Self::Continuous { 1 } else { 2 }
    }
}

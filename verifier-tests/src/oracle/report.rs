//! The tally of a run.

use std::collections::BTreeMap;

/// How the walk at one instruction compares with the true stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// The walk gave the true stack.
    Whole,
    /// The walk is in a function such as `longjmp`, and gave the true stack of the jump's target.
    Ahead,
    /// The walk gave the start of the true stack, and is marked.
    Incomplete,
    /// The walk went wrong, and the proof cut it to the start of the true stack.
    Disproved,
    Wrong,
}

impl Verdict {
    pub const ALL: [Self; 5] =
        [Self::Whole, Self::Ahead, Self::Incomplete, Self::Disproved, Self::Wrong];
}

#[derive(Debug, Default)]
pub struct Report {
    counts: [u64; Verdict::ALL.len()],
    /// Where the walks that weren't whole ended or went astray, with counts.
    pub places: BTreeMap<(Verdict, String), u64>,
    /// The program ran to its end, and failed.
    pub has_failed: bool,
}

impl Report {
    pub fn count(&self, verdict: Verdict) -> u64 {
        self.counts[verdict as usize]
    }

    pub fn steps(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub(super) fn add(&mut self, verdict: Verdict, place: impl FnOnce() -> String) {
        self.counts[verdict as usize] += 1;
        if verdict >= Verdict::Incomplete {
            *self.places.entry((verdict, place())).or_default() += 1;
        }
    }
}

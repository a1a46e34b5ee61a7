//! Compares the time that the samples stand for with the CPU time that the target used.

use serde::Serialize;

/// The share of the CPU time that the samples must account for, apart from random error.
const ENOUGH: f64 = 0.9;
/// How many standard deviations the number of samples may be short by chance.
const DEVIATIONS: f64 = 4.0;

/// `docs/reference/statistics.md` says what each field means.
#[derive(Debug, Serialize)]
pub struct CpuTime {
    pub used_ns: Option<u64>,
    pub sampled_ns: u64,
    pub skipped: u64,
    pub shortfall: Option<Shortfall>,
}

/// Why the samples stand for clearly less CPU time than was used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Shortfall {
    /// The ring buffer had no room for the samples.
    Lost,
    /// The kernel throttled the clock for a while.
    Throttled,
    /// No tick of the clock fell in the missing time.
    MissedTicks,
}

impl Shortfall {
    /// Returns the cause of a shortfall, if there is one. `due`, `kept` and `lost` count periods of
    /// the clock.
    pub fn find(due: f64, kept: u64, lost: u64, was_throttled: bool) -> Option<Self> {
        let is_short = |periods: u64| (periods as f64) < ENOUGH * due - DEVIATIONS * due.sqrt();
        is_short(kept).then(|| match (is_short(kept + lost), was_throttled) {
            (false, _) => Self::Lost,
            (true, true) => Self::Throttled,
            (true, false) => Self::MissedTicks,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chance_is_no_shortfall() {
        assert_eq!(Shortfall::find(10.0, 1, 0, false), None);
        assert_eq!(Shortfall::find(1000.0, 900, 0, true), None);
    }

    #[test]
    fn a_shortfall_has_the_cause_that_explains_it() {
        assert_eq!(Shortfall::find(1000.0, 500, 490, true), Some(Shortfall::Lost));
        assert_eq!(Shortfall::find(1000.0, 500, 10, true), Some(Shortfall::Throttled));
        assert_eq!(Shortfall::find(300.0, 1, 0, false), Some(Shortfall::MissedTicks));
    }
}

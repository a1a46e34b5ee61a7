//! A recording that gives a profile each interval, for as long as it runs.

use std::time::Duration;

use anyhow::Result;

use super::{Figures, Recording, Urgency, Watch};
use crate::sample::{Stats, Unnamed};

pub struct Interval {
    pub unnamed: Unnamed,
    pub figures: Figures,
    pub warnings: Vec<String>,
}

impl Recording {
    pub fn figures(&self) -> Figures {
        self.sampler.figures()
    }

    /// Like [`Self::run`], and gives how long it ran. No ring is read while `take` runs.
    pub fn run_in_intervals(
        mut self,
        interval: Duration,
        duration: Option<Duration>,
        mut take: impl FnMut(Interval) -> Result<()>,
    ) -> Result<(Stats, Duration, Watch)> {
        let (urgency, duration) = (Urgency::claim(), duration.unwrap_or(Duration::MAX));
        loop {
            // Intervals that passed while we were stopped are not made up for.
            let passed = self.started.elapsed().as_nanos() / interval.as_nanos();
            let end = Duration::from_nanos_u128(interval.as_nanos() * (passed + 1));
            self.follow_until(end.min(duration), None);
            if end >= duration {
                self.watch.time_is_up();
            }
            if self.watch.is_over() {
                break;
            }
            take(self.cut())?;
        }
        let duration = self.stop();
        drop(urgency);
        self.sampler.walk_last_snapshots(&mut self.watch);
        take(self.cut())?;
        let (_, mut stats) = self.sampler.finish(&mut self.watch);
        // Nothing was left to name, which it would complain of.
        stats.warnings.take();
        Ok((stats, duration, self.watch))
    }

    fn cut(&mut self) -> Interval {
        let mut unnamed = self.sampler.cut();
        let warnings = std::mem::take(&mut unnamed.warnings);
        Interval { unnamed, figures: self.figures(), warnings }
    }
}

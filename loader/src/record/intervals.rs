//! A recording that produces a profile each interval, for as long as it runs.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use super::{PriorityBoost, Recording, Stats, StopCondition};
use crate::count::Totals;
use crate::maps::MapUse;
use crate::names::PartlyNamed;

/// The state of a running recording. The counts are since its start.
#[derive(Default)]
pub struct LiveStats {
    pub totals: Totals,
    /// How many files have been mapped, by the outcome of opening them.
    pub mappings: BTreeMap<&'static str, u64>,
    pub binaries: usize,
    pub map_use: MapUse,
    pub map_sizes: MapUse,
    pub map_bytes: u64,
}

impl Recording {
    pub fn figures(&self) -> LiveStats {
        let (unwinder, files) =
            (&self.session.tracker.unwinder, &self.session.tracker.processes.files);
        let (mut totals, (map_sizes, map_bytes)) =
            (self.session.counter.totals.clone(), unwinder.map_sizes());
        totals.lost += unwinder.scratch.lost();
        LiveStats {
            totals,
            mappings: files.outcomes.clone(),
            binaries: files.binaries.count(),
            map_use: unwinder.map_use(),
            map_bytes,
            map_sizes,
        }
    }

    /// Like [`Self::run`], but passes each interval's profile to `take`, which must be quick: no
    /// ring is read meanwhile. It also returns how long sampling lasted.
    pub fn run_in_intervals(
        mut self,
        interval: Duration,
        duration: Option<Duration>,
        mut take: impl FnMut(PartlyNamed, LiveStats) -> Result<()>,
    ) -> Result<(Stats, Duration, StopCondition)> {
        let (boost, duration) = (PriorityBoost::start(), duration.unwrap_or(Duration::MAX));
        loop {
            // Intervals that passed while this process was suspended are skipped.
            let passed = self.started.elapsed().as_nanos() / interval.as_nanos();
            let end = Duration::from_nanos_u128(interval.as_nanos() * (passed + 1));
            self.follow_until(end.min(duration), None);
            if end >= duration {
                self.stop_condition.time_is_up();
            }
            if self.stop_condition.is_over() {
                break;
            }
            take(self.session.cut(), self.figures())?;
        }
        let duration = self.stop();
        drop(boost);
        self.session.finish_snapshots(&mut self.stop_condition);
        take(self.session.cut(), self.figures())?;
        let stats = self.session.finish_counting(&mut self.stop_condition).stats;
        Ok((stats, duration, self.stop_condition))
    }
}

//! Cuts a profile to a span of time.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};

use super::{Profile, nanoseconds};

#[derive(Clone, Copy, Debug)]
pub enum Moment {
    AfterStart(Duration),
    At(SystemTime),
}

/// A range of times since the Unix epoch. The end is not included.
#[derive(Clone, Copy, Debug)]
pub struct TimeWindow {
    from: Duration,
    to: Duration,
}

/// How a profile overlaps a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlap {
    None,
    /// All the samples that remain in the profile are inside the window.
    Exact,
    /// The profile is partly inside, but its samples have no times, so it was left as it was.
    Inexact,
}

impl TimeWindow {
    /// Resolves `--from` and `--to`. Relative times count from `start`, which is the start of the
    /// earliest profile.
    pub fn new(
        from: Option<Moment>,
        to: Option<Moment>,
        start: Option<SystemTime>,
    ) -> Result<Self> {
        let place = |moment| match moment {
            Moment::AfterStart(offset) => {
                since_1970(start.unwrap_or(UNIX_EPOCH)).saturating_add(offset)
            }
            Moment::At(time) => since_1970(time),
        };
        let from = from.map_or(Duration::ZERO, place);
        let to = to.map_or(Duration::MAX, place);
        ensure!(from < to, "--from must be before --to");
        Ok(Self { from, to })
    }

    /// Returns whether the window ends by `first` or starts after `last`.
    pub fn misses(self, first: SystemTime, last: SystemTime) -> bool {
        self.to <= since_1970(first) || self.from > since_1970(last)
    }

    pub fn cut(self, profile: &mut Profile) -> Result<Overlap> {
        let start = since_1970(profile.start.context("it doesn't say when it was recorded")?);
        let (from, to) = (self.from.saturating_sub(start), self.to.saturating_sub(start));
        if to.is_zero() || from >= profile.duration && !from.is_zero() {
            return Ok(Overlap::None);
        } else if from.is_zero() && to >= profile.duration {
            return Ok(Overlap::Exact);
        } else if profile.timeline.is_empty() {
            return Ok(Overlap::Inexact);
        }
        profile.values.clear();
        let kept = nanoseconds(from)..nanoseconds(to);
        for event in std::mem::take(&mut profile.timeline) {
            if kept.contains(&event.time) {
                profile.add_at(event.sample, event.value, event.time - kept.start);
            }
        }
        profile.start = Some(UNIX_EPOCH + start + from);
        profile.duration = to.min(profile.duration) - from;
        Ok(Overlap::Exact)
    }
}

fn since_1970(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

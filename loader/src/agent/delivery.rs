//! Sends one sink's profiles in order, and retries those that may yet succeed.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use super::queue::{ExportOutcome, Queue};
use super::sink::{Answer, Payload, Sink};
use crate::host::Warnings;
use crate::host::messages::say;

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_mins(1);
/// The longest `Retry-After` that is honoured. A longer one is most likely a mistake.
const MAX_ASKED_WAIT: Duration = Duration::from_hours(1);
/// One profile that always fails mustn't hold up the rest for ever.
const MAX_ATTEMPTS: u32 = 10;

struct Exporter<'a> {
    sink: &'a Sink,
    queue: &'a Queue,
    log: Warnings,
    /// How many attempts in a row have needed a retry, across all profiles.
    failures: u32,
    /// When the current backoff ends. It is cut short once, when the agent is told to exit.
    backoff: Instant,
    is_closing: bool,
    /// When the back end's `Retry-After` ends.
    asked: Instant,
}

/// Sends the queue's profiles to the sink. It never returns.
pub fn run(sink: &Sink, queue: &Queue) {
    let (now, log) = (Instant::now(), Warnings::log());
    let mut exporter =
        Exporter { sink, queue, log, failures: 0, backoff: now, is_closing: false, asked: now };
    loop {
        let payload = queue.pop();
        queue.record_outcome(payload.samples, exporter.deliver(&payload));
    }
}

impl Exporter<'_> {
    fn deliver(&mut self, payload: &Payload) -> ExportOutcome {
        for _ in 0..MAX_ATTEMPTS {
            if !self.wait_for_turn() {
                return ExportOutcome::Shutdown;
            }
            let answer = match self.sink.send(payload) {
                failed @ Answer::Failed(_) if self.is_closing => {
                    self.sink.rescue(payload).unwrap_or(failed)
                }
                answer => answer,
            };
            self.queue.note(&answer);
            let (outcome, remark) = match answer {
                Answer::Accepted(warning) => (Some(ExportOutcome::Exported), warning),
                Answer::PartlyAccepted(why) => (Some(ExportOutcome::PartlyRejected), Some(why)),
                Answer::Refused(why) => (Some(ExportOutcome::Refused), Some(why)),
                Answer::Busy(why, asked) => (None, Some(self.back_off(&why, asked))),
                Answer::Failed(why) => (None, Some(self.back_off(&why, None))),
            };
            let name = self.sink.name();
            self.log.extend(remark.map(|remark| format!("{name}: {remark}")));
            if let Some(outcome) = outcome {
                if std::mem::take(&mut self.failures) > 0 && outcome == ExportOutcome::Exported {
                    say(format_args!("{name}: exporting again"));
                }
                return outcome;
            }
        }
        ExportOutcome::GivenUp
    }

    /// Schedules the next attempt, and returns the line for the log.
    fn back_off(&mut self, why: &str, asked: Option<Duration>) -> String {
        let now = Instant::now();
        self.asked = now + asked.unwrap_or_default().min(MAX_ASKED_WAIT);
        // Back off even after `Retry-After: 0`, or a fleet of agents would overload a back end that
        // is in trouble.
        self.backoff = now + backoff(self.failures);
        self.failures = self.failures.saturating_add(1);
        format!("{why}; trying again")
    }

    /// Sleeps until the next attempt is due. Returns false if the agent must exit before then.
    fn wait_for_turn(&mut self) -> bool {
        self.queue.sleep_while_open(self.backoff.max(self.asked));
        let Some(deadline) = self.queue.deadline() else {
            return true;
        };
        if !std::mem::replace(&mut self.is_closing, true) {
            (self.backoff, self.failures) = (Instant::now(), self.failures.min(1));
        }
        let turn = self.backoff.max(self.asked);
        if turn < deadline {
            std::thread::sleep(turn.saturating_duration_since(Instant::now()));
        }
        turn < deadline
    }
}

/// Returns the delay before a retry, which doubles with each failure. Up to half is taken off at
/// random, so that a fleet of agents spreads out.
fn backoff(failures: u32) -> Duration {
    let whole = FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(failures)).min(MAX_BACKOFF);
    let random = RandomState::new().hash_one(failures) as f64 / u64::MAX as f64;
    whole.mul_f64(1.0 - random / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_up_to_its_ceiling_and_is_jittered() {
        for (failures, millis) in
            [(0, 500), (1, 1000), (5, 16_000), (7, 60_000), (u32::MAX, 60_000)]
        {
            let whole = Duration::from_millis(millis);
            let waits: Vec<_> = (0..20).map(|_| backoff(failures)).collect();
            assert!(waits.iter().all(|wait| (whole / 2..=whole).contains(wait)), "{waits:?}");
            assert!(waits.iter().any(|&wait| wait != waits[0]));
        }
    }
}

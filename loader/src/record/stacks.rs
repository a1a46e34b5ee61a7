//! Takes every thread's stack once. A thread that is off CPU is read directly, and a running one is
//! sampled.

use std::time::{Duration, Instant};

use anyhow::Result;
use ehbpf_compiler::Incomplete;
use ehbpf_runtime::layout::Thread;
use foldhash::HashSet;

use super::session::Session;
use super::still_threads::ThreadState;
use super::{Recorded, Recording, StopCondition};
use crate::maps::Threads;
use crate::output::ThreadStates;

/// How long to wait for a running thread to be sampled, or to leave its CPU.
const SAMPLING_TIME: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(5);
const RUNNING: &str = "running";

/// The kernel's `TASK_*` state bits. A bit comes before any others that are set along with it, so
/// the first match is the most specific.
const STATES: [(u32, &str); 7] = [
    (0x8000, "frozen"),
    (0x8, "stopped by a debugger"),
    (0x4, "stopped"),
    (0x40, "parked"),
    (0x400, "idle"),
    (0x2, "uninterruptible"),
    (0x1, "sleeping"),
];

impl Recording {
    /// Follows the target for `delay`, and then takes its stacks.
    pub fn take_stacks(mut self, delay: Duration) -> Result<Recorded> {
        self.follow_until(delay, None);
        self.stop_condition.time_is_up();
        let thread_states = self.session.take_stacks(&mut self.stop_condition)?;
        self.stop();
        let (profile, stats) = self.session.finish(&mut self.stop_condition);
        Ok(Recorded { profile, stats, thread_states, stop_condition: self.stop_condition })
    }
}

impl Session {
    fn take_stacks(&mut self, stop_condition: &mut StopCondition) -> Result<ThreadStates> {
        let mut threads = Threads::load(&self.tracker.unwinder)?;
        let mut left = self.tracker.list_threads(&threads)?;
        let mut states = ThreadStates::from_iter(left.iter().map(|thread| (thread.tid, RUNNING)));
        self.wanted().extend(left.iter().map(|thread| thread.tid));
        let mut sampling_since = None::<Instant>;
        loop {
            for thread in std::mem::take(&mut left) {
                match self.read_thread(&mut threads, &thread, stop_condition)? {
                    // The thread may have been sampled meanwhile.
                    ThreadState::Still(still) if self.wanted().contains(&thread.tid) => {
                        states.insert(thread.tid, state(&still.thread));
                        self.add_thread(*still, 0);
                    }
                    ThreadState::Running => left.push(thread),
                    // A thread that is gone stays wanted, since a snapshot of it may be waiting for
                    // a table.
                    ThreadState::Still(_) | ThreadState::Gone => {}
                }
            }
            self.round();
            left.retain(|thread| self.wanted().contains(&thread.tid));
            match sampling_since {
                _ if left.is_empty() => break,
                Some(since) if since.elapsed() > SAMPLING_TIME => break,
                Some(_) => {}
                None => {
                    // A thread's first sample is its only one, so BPF must know its runtime by then.
                    left.iter().for_each(|thread| _ = self.tracker.adopt(thread.pid));
                    self.round();
                    self.tracker.unwinder.directory.set_sampling(true);
                    sampling_since = Some(Instant::now());
                }
            }
            self.tracker.sleep([], RETRY_INTERVAL);
        }
        if !left.is_empty() {
            // A thread's sample may be a snapshot that still waits for a table.
            self.tracker.unwinder.directory.set_sampling(false);
            self.finish_snapshots(stop_condition);
            left.retain(|thread| self.wanted().contains(&thread.tid));
        }
        for thread in left {
            let stand_in = self.tracker.thread_without_stack(thread, Incomplete::NoSample);
            self.add_thread(stand_in, 0);
        }
        Ok(states)
    }

    fn wanted(&mut self) -> &mut HashSet<u32> {
        self.wanted_threads.get_or_insert_default()
    }
}

/// Returns the name of the state of a thread that is not on a CPU.
fn state(thread: &Thread) -> &'static str {
    let known = STATES.iter().find(|(bit, _)| thread.state & bit != 0);
    known.map_or("waiting for a CPU", |(_, name)| name)
}

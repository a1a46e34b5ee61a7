//! Every thread's stack, once. A thread that stands still is read, and a running one is sampled.

use std::time::{Duration, Instant};

use anyhow::Result;
use ehbpf_compiler::Incomplete;
use ehbpf_runtime::layout::Thread;
use foldhash::HashSet;

use super::sampler::Sampler;
use super::still_threads::{Look, StillThread};
use super::{Recorded, Recording, Watch};
use crate::attach::Threads;
use crate::output::ThreadStates;
use crate::sys::wait;

/// How long a running thread gets to meet a tick of the clock, or to stand still.
const SAMPLING_TIME: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(5);
const RUNNING: &str = "running";

/// The kernel's `TASK_*` bits, each ahead of those that it comes with.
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
        self.watch.time_is_up();
        let thread_states = self.sampler.take_stacks(&mut self.watch)?;
        self.stop();
        let (profile, stats) = self.sampler.finish(&mut self.watch);
        Ok(Recorded { profile, stats, thread_states, watch: self.watch })
    }
}

impl Sampler {
    fn take_stacks(&mut self, watch: &mut Watch) -> Result<ThreadStates> {
        let mut threads = Threads::load(&self.tracker.unwinder)?;
        let mut left = self.list_threads(&threads)?;
        let mut states = ThreadStates::from_iter(left.iter().map(|thread| (thread.tid, RUNNING)));
        self.wanted().extend(left.iter().map(|thread| thread.tid));
        let mut sampling_since = None::<Instant>;
        loop {
            for thread in &left {
                match self.look_at(&mut threads, thread, watch)? {
                    // A sample of it may have come meanwhile.
                    Look::Still(still) if self.wanted().remove(&thread.tid) => {
                        states.insert(thread.tid, state(&still.thread));
                        self.add_thread(&still, 0, 1);
                    }
                    Look::Gone => _ = self.wanted().remove(&thread.tid),
                    Look::Still(_) | Look::Running => {}
                }
            }
            self.catch_up();
            left.retain(|thread| self.wanted().contains(&thread.tid));
            match sampling_since {
                _ if left.is_empty() => break,
                Some(since) if since.elapsed() > SAMPLING_TIME => break,
                Some(_) => {}
                None => {
                    self.tracker.unwinder.directory.set_sampling(true);
                    sampling_since = Some(Instant::now());
                }
            }
            wait(self.tracker.descriptors(), RETRY_INTERVAL);
        }
        self.wanted().clear();
        for thread in left {
            self.add_thread(&StillThread::without_stack(thread, Incomplete::NoSample), 0, 1);
        }
        Ok(states)
    }

    fn wanted(&mut self) -> &mut HashSet<u32> {
        self.tracker.observer.wanted_threads.get_or_insert_default()
    }
}

/// The name of the state of a thread that is not on a CPU.
fn state(thread: &Thread) -> &'static str {
    let known = STATES.iter().find(|(bit, _)| thread.state & bit != 0);
    known.map_or("waiting for a CPU", |(_, name)| name)
}

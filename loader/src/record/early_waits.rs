//! Records the waits that began before a recording did. `sched_switch` never fires for a thread
//! that stays blocked, so user space takes its stack and adds the wait to BPF's map.

use anyhow::Result;
use ehbpf_runtime::Trigger;
use ehbpf_runtime::layout::{Sum, Thread};
use foldhash::HashMap;

use super::StopCondition;
use super::session::Session;
use super::stats::warn_of_untracked;
use super::still_threads::ThreadState;
use crate::maps::{Threads, Waits};
use crate::track::Event;

/// The most passes over the threads. Each pass after the first finds only the threads that raced
/// with the one before.
const MAX_PASSES: usize = 4;

/// A wait that user space has noted.
struct Noted {
    hash: u64,
    /// The thread's count of context switches when its stack was taken.
    switches: u64,
}

impl Session {
    /// Returns once every thread that is off CPU has a wait in BPF's map. BPF must be noting the
    /// waits that begin, and the recording must not have started.
    pub fn note_early_waits(&mut self, stop_condition: &mut StopCondition) -> Result<()> {
        let unwinder = &self.tracker.unwinder;
        let (mut threads, mut waits) = (Threads::load(unwinder)?, Waits::new(&unwinder.maps)?);
        let counts_runnable = unwinder.config().triggers.contains(&Trigger::PerfEvent);
        let is_waiting = |thread: &Thread| thread.state != 0 || counts_runnable;
        // These hashes are even, so they can't collide with BPF's own, which are odd.
        let mut hashes = (2..).step_by(2);
        let mut listed = self.tracker.list_threads(&threads)?;
        let mut untracked = 0;
        for _ in 0..MAX_PASSES {
            let mut noted = HashMap::default();
            untracked = 0;
            for thread in listed.iter().filter(|thread| is_waiting(thread)) {
                if waits.get(thread.task).is_some() {
                    continue;
                }
                // BPF will see a thread that is running when it next leaves its CPU.
                let ThreadState::Still(still) =
                    self.read_thread(&mut threads, thread, stop_condition)?
                else {
                    continue;
                };
                let Some(hash) = hashes.next().filter(|_| is_waiting(&still.thread)) else {
                    continue;
                };
                if waits.add(thread.task, hash) {
                    noted.insert(thread.task, Noted { hash, switches: still.thread.switches });
                    self.add_thread(*still, hash);
                } else if waits.get(thread.task).is_none() {
                    untracked += 1;
                }
            }
            if noted.is_empty() {
                break;
            }
            listed = self.tracker.list_threads(&threads)?;
            withdraw_ended(&mut waits, noted, &listed);
        }
        warn_of_untracked(&self.warnings, untracked);

        self.round();
        let sum = Sum { samples: 1, weight: 0 };
        self.count(
            waits.all().flatten().map(|it| Event::Credit { hash: it.hash, sum, time: 0 }).collect(),
        );
        Ok(())
    }
}

/// Removes the noted waits of the threads that have run since. BPF ends a wait when its thread runs
/// again, but misses a wait that we added just after that.
fn withdraw_ended(waits: &mut Waits, mut noted: HashMap<u64, Noted>, listed: &[Thread]) {
    for thread in listed.iter().filter(|thread| thread.is_on_cpu == 0) {
        if noted.get(&thread.task).is_some_and(|noted| noted.switches == thread.switches) {
            noted.remove(&thread.task);
        }
    }
    for (task, noted) in noted {
        if waits.get(task).is_some_and(|wait| wait.hash == noted.hash) {
            waits.remove(task);
        }
    }
}

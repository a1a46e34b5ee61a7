//! Takes the stack of a thread that is off its CPU, and waits for the tables that this needs.

use anyhow::Result;
use ehbpf_runtime::layout::{SavedState, Thread};

use super::StopCondition;
use super::session::Session;
use crate::maps::Threads;
use crate::track::{StillThread, Tracker};

/// What a thread was doing when we tried to read it.
pub enum ThreadState {
    Still(Box<StillThread>),
    Running,
    Gone,
}

impl Session {
    pub fn read_thread(
        &mut self,
        threads: &mut Threads,
        listed: &Thread,
        stop_condition: &mut StopCondition,
    ) -> Result<ThreadState> {
        loop {
            let Some(open) = threads.open(listed)? else { return Ok(ThreadState::Gone) };
            if open.memory.has_moved {
                return Ok(ThreadState::Running);
            }
            if open.saved.user_mode == SavedState::NATIVE {
                self.round();
            }
            let Some(still) = self.tracker.walk_thread(open) else {
                return Ok(ThreadState::Running);
            };
            if let Some(binary) = &still.uncompiled {
                self.tracker.compiler.request(binary);
                let is_ready = |tracker: &Tracker| {
                    binary.compiled().is_some()
                        && !tracker.compiler.amendments.is_amending(binary.id)
                };
                if self.wait_for_tables(stop_condition, is_ready) {
                    continue;
                }
            }
            return Ok(ThreadState::Still(still.into()));
        }
    }

    /// Adds a thread's stack to the profile with no samples. A later credit can refer to it by
    /// `hash`.
    pub fn add_thread(&mut self, still: StillThread, hash: u64) {
        let events = self.tracker.report_thread(still, hash);
        self.count(events);
    }
}

//! Takes the stack of a thread that is off its CPU, in user space and without stopping it.

use std::sync::Arc;

use anyhow::Result;
use ehbpf_compiler::Incomplete;
use ehbpf_runtime::layout::{Sample, SavedState, Thread};
use foldhash::HashSet;
use zerocopy::FromZeros;

use super::Watch;
use super::sampler::Sampler;
use crate::attach::Threads;
use crate::binary::Binary;
use crate::kernel::cgroup;
use crate::process::{AddressSpace, procfs};
use crate::sample::{Returns, Snapshot, Walk};
use crate::sys::monotonic_ns;

/// `EXIT_DEAD` and `EXIT_ZOMBIE`.
const EXITED: u32 = 0x30;
/// `/proc` gives no mappings while another thread keeps changing them.
const READS_OF_MAPPINGS: usize = 4;

pub enum Look {
    Still(Box<StillThread>),
    Running,
    Gone,
}

pub struct StillThread {
    pub thread: Thread,
    walk: Walk,
    kernel: Vec<u64>,
    space: AddressSpace,
}

impl StillThread {
    /// A thread of which no frame is known.
    pub fn without_stack(thread: Thread, reason: Incomplete) -> Self {
        let walk = Walk { frames: Vec::new(), incomplete: Some(reason), uncompiled: None };
        Self { thread, walk, kernel: Vec::new(), space: AddressSpace::default() }
    }
}

impl Sampler {
    /// The target's threads that haven't exited.
    pub fn list_threads(&self, threads: &Threads) -> Result<Vec<Thread>> {
        let mut listed = threads.list()?;
        let pids =
            self.cgroup.as_deref().map(|directory| HashSet::from_iter(cgroup::pids(directory)));
        listed.retain(|thread| {
            thread.state & EXITED == 0
                && pids.as_ref().is_none_or(|pids| pids.contains(&thread.pid))
        });
        Ok(listed)
    }

    /// Walks a thread's stack, and waits for the tables that this needs.
    pub fn look_at(
        &mut self,
        threads: &mut Threads,
        listed: &Thread,
        watch: &mut Watch,
    ) -> Result<Look> {
        loop {
            let look = self.look_once(threads, listed)?;
            let Look::Still(still) = &look else { return Ok(look) };
            match &still.walk.uncompiled {
                Some(binary) if self.wait_for_table(binary, watch) => {}
                _ => return Ok(look),
            }
        }
    }

    fn wait_for_table(&mut self, binary: &Arc<Binary>, watch: &mut Watch) -> bool {
        self.tracker.binaries.compile(binary);
        self.wait_for_tables(watch, |_| binary.compiled().is_some())
    }

    fn look_once(&mut self, threads: &mut Threads, listed: &Thread) -> Result<Look> {
        let Some(mut open) = threads.open(listed)?.filter(|open| open.thread.state & EXITED == 0)
        else {
            return Ok(Look::Gone);
        };
        if open.memory.has_moved {
            return Ok(Look::Running);
        }
        let (thread, saved) = (open.thread, &open.saved);
        let mut kernel =
            Vec::from_iter(saved.kernel.into_iter().take(saved.kernel_frames as usize));
        // All are return addresses, whereas a sample's first is the instruction itself.
        kernel.iter_mut().take(1).for_each(|address| *address = address.wrapping_sub(1));
        let mut still = StillThread {
            kernel,
            ..StillThread::without_stack(thread, Incomplete::ForeignProcess)
        };
        match saved.user_mode {
            SavedState::NONE => still.walk.incomplete = None,
            SavedState::NATIVE => {
                // The mappings are now at least as new as the registers.
                self.catch_up();
                let space =
                    (0..READS_OF_MAPPINGS).find_map(|_| self.tracker.adopt(thread.pid).cloned());
                still.space = space.unwrap_or_default();
                let pending = saved.pending.into_iter().take(saved.pending_returns as usize);
                let returns = Returns { trampoline: saved.trampoline, pending: pending.collect() };
                let start = Snapshot::new(
                    Sample::new_zeroed(),
                    saved.registers,
                    Vec::new(),
                    Vec::new(),
                    returns,
                );
                let walker = &mut self.tracker.observer.walker;
                still.walk =
                    start.walk_with(walker, &still.space, |address| open.memory.word(address));
            }
            _ => {}
        }
        Ok(if open.memory.has_moved { Look::Running } else { Look::Still(Box::new(still)) })
    }

    /// Adds the stack to the profile. It counts as `samples`, and can be credited by `hash`.
    pub fn add_thread(&mut self, still: &StillThread, hash: u64, samples: u32) {
        let Thread { pid, tid, cgroup, comm, .. } = still.thread;
        let time = monotonic_ns();
        let sample = Sample { pid, tid, cgroup, comm, hash, samples, time, ..Sample::new_zeroed() };
        let wants_text = self.tracker.unwinder.config().by_command_line;
        if let Some(text) = wants_text.then(|| procfs::command_line(pid)).flatten() {
            self.tracker.processes.set_command_line(pid, text);
        }
        let process = self.tracker.processes.get(pid);
        self.tracker.observer.add_thread(
            &sample,
            &still.walk,
            &still.kernel,
            &still.space,
            process,
        );
    }
}

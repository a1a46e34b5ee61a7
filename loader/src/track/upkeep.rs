//! Keeps the maps filled, and clears away what is no longer in use.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Event, SETTLING_TIME, Tracker};
use crate::binary::{Amendment, BinaryId, LoadPolicy, TargetBinary};
use crate::host::sys::{monotonic_ns, wait};
use crate::maps::directory::MANY_MAPPINGS;
use crate::process::AddressSpace;

/// The time between sweeps while a map is filling up.
const HURRIED_SWEEP_INTERVAL: Duration = Duration::from_millis(20);
/// How many sweeps it takes to free the table of a process that has just exited.
const SWEEPS_TO_EVICT: u32 = 6;

impl Tracker {
    /// Tells BPF the runtimes of the processes that have changed. The records must have just been read, or
    /// a process that has since called exec would get its old runtime back.
    pub(super) fn attach_runtimes(&mut self) {
        for (pid, space) in
            self.changed.keys().filter_map(|&pid| Some((pid, self.processes.space(pid)?)))
        {
            if self.load_policy == LoadPolicy::Eager && space.runtime().is_some() {
                self.unwinder.directory.follow(pid);
            }
            self.runtimes.attach(&mut self.unwinder, pid, space);
        }
    }

    /// Gets ready to walk a process's Java frames in user space, if it has a JVM. BPF is soon told.
    pub(super) fn attach_jvm(&mut self, pid: u32, space: &AddressSpace) {
        let is_new = self.runtimes.jvms.of(pid, space).is_none();
        if is_new && self.runtimes.attach_jvm(&mut self.unwinder, pid, space).is_some() {
            self.changed.insert(pid, monotonic_ns());
        }
    }

    /// Gives BPF the new mappings before a sample needs them. If a process's generation is the same
    /// before and after a read, the model then holds exactly that generation's mappings.
    pub(super) fn publish_changes(&mut self) {
        self.has_adopted = false;
        let now = monotonic_ns();
        let pids: Vec<u32> =
            self.changed.keys().copied().filter(|&pid| self.processes.is_tracked(pid)).collect();
        self.changed
            .retain(|_, &mut time| now.saturating_sub(time) < SETTLING_TIME.as_nanos() as u64);
        let directory = &mut self.unwinder.directory;
        let unpublished = |pid| {
            if self.load_policy == LoadPolicy::Eager {
                directory.follow(pid);
            }
            let generation = directory.generation(pid)?;
            let Some(published) = directory.published(generation) else {
                return Some((pid, generation));
            };
            if published.has_binaries_of(self.processes.space(pid)?) {
                return None;
            }
            // BPF should have started a new generation, but has not. Its hook mistook an `mprotect`
            // of a file for a JIT's, or didn't run: from Linux 7.0 it is skipped while another task
            // is preempted in it.
            directory.advance(pid);
            Some((pid, directory.generation(pid)?))
        };
        let before: Vec<(u32, u64)> = pids.into_iter().filter_map(unpublished).collect();
        if before.is_empty() {
            return;
        }
        self.read_inputs();
        for (pid, generation) in before {
            let directory = &mut self.unwinder.directory;
            if let Some(space) = self.processes.space_at(pid, monotonic_ns(), generation)
                && space.extents().len() <= MANY_MAPPINGS
                && directory.generation(pid) == Some(generation)
            {
                directory.publish(generation, space);
            }
        }
    }

    /// Gives BPF the tables that have been compiled since the last round, and walks the snapshots
    /// that waited for them.
    pub(super) fn load_tables(&mut self) {
        let mut compiled = self.compiler.take_finished();
        let mut amended = self.compiler.amendments.take_finished();
        if compiled.is_empty() && amended.is_empty() {
            return;
        }
        self.last_table = Instant::now();
        amended.retain(|_| !self.has_stopped);
        for Amendment { binary, is_repair } in amended {
            if self.load_table(binary.unleased()) && is_repair {
                self.drop_cached_rules(binary.id);
                self.unwinder.scratch.wait_for_samples();
                self.compiler.amendments.note_repair_in_effect(binary.id);
            }
        }
        compiled.retain(|_| !self.has_stopped);
        for binary in compiled {
            // A file is often gone before we open it, and that matters only if a stack is in it.
            if binary.contents.is_some() {
                self.warnings.extend(binary.fault());
            }
            if !self.load_table(binary.unleased()) {
                self.hurried_sweeps = SWEEPS_TO_EVICT;
            }
        }
        self.retry_snapshots();
    }

    /// BPF asks a chunk only for a rule that it hasn't cached, so it must forget the table's.
    pub(super) fn use_new_chunks(&mut self) {
        let binaries = Vec::from_iter(self.unwinder.chunks.iter().flat_map(|it| it.take_new()));
        binaries.into_iter().for_each(|binary| self.drop_cached_rules(binary));
    }

    /// BPF caches rules by generation, so each process that has mapped the binary gets a new one.
    fn drop_cached_rules(&mut self, binary: BinaryId) {
        for pid in self.processes.with_binary(binary) {
            self.unwinder.directory.advance(pid);
            self.changed.insert(pid, monotonic_ns());
        }
    }

    /// Puts a binary's table in the kernel, and returns whether there was room.
    fn load_table(&mut self, binary: Arc<TargetBinary>) -> bool {
        let (effect, option) = if self.unwinder.config().is_portable {
            ("are not-ready", "--table-memory")
        } else {
            ("were unwound in user space", "--max-map-memory")
        };
        let cause = match self.add_table(&binary) {
            Ok(true) => return true,
            Ok(false) => format!("raise {option}"),
            Err(error) => format!("{error:#}"),
        };
        let path = binary.path.display();
        self.warnings.add(format!(
            "no room in the kernel for the table of {path}, so its stacks {effect}: {cause}"
        ));
        self.awaiting_room.retain(|waiting| waiting.id != binary.id);
        self.awaiting_room.push(binary);
        false
    }

    /// Adds a binary's table. If the array must grow, loading the new walkers takes tens of
    /// milliseconds, in which snapshots of a large stack would fill the ring. So the ring is
    /// drained meanwhile.
    fn add_table(&mut self, binary: &TargetBinary) -> Result<bool> {
        let artifact = self.compiler.amendments.artifact(binary);
        if !artifact.is_some_and(|artifact| self.unwinder.must_grow_for(artifact)) {
            return self.unwinder.add(binary, artifact);
        }
        std::thread::scope(|scope| {
            let adding = std::thread::Builder::new()
                .spawn_scoped(scope, || self.unwinder.add(binary, artifact))?;
            while !adding.is_finished() {
                wait([self.ring.as_fd()], SETTLING_TIME);
                let messages = self.ring.drain(monotonic_ns()).into_iter();
                self.deferred.extend(messages.map(Into::into));
            }
            adding.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Returns the time until the next sweep, which is zero once one is due.
    pub(super) fn until_sweep(&self) -> Duration {
        let is_hurried = self.hurried_sweeps > 0 || self.unwinder.directory.is_filling_up();
        let interval =
            if is_hurried { HURRIED_SWEEP_INTERVAL } else { self.load_policy.sweep_interval() };
        interval.saturating_sub(self.last_sweep.elapsed())
    }

    /// Forgets exited processes, withdraws their mappings and evicts idle binaries. Each part keeps
    /// what it finds unused until the next sweep, by when the rings have been read.
    pub(super) fn sweep(&mut self) {
        self.exited.extend(self.processes.sweep());
        let waiting = self.snapshots.waiting_pids();
        for pid in Vec::from_iter(self.exited.extract_if(.., |pid| !waiting.contains(pid))) {
            self.forget_jit(pid);
            self.events.push(Event::Exited { pid });
        }
        self.sweep_jits();
        let mut outdated = self.processes.with_many_new_mappings();
        if self.load_policy == LoadPolicy::Continuous {
            outdated.extend(self.processes.with_missing_files());
        }
        for pid in outdated {
            self.read_process(pid);
            // The process's published mappings hold leases on the binaries too, so they are
            // replaced.
            self.unwinder.directory.advance(pid);
            self.changed.insert(pid, monotonic_ns());
        }
        self.unwinder.directory.sweep();
        let needs_room = self.awaiting_room.iter().any(|binary| binary.is_leased());
        let evicted =
            self.processes.files.sweep(if needs_room { 1 } else { self.load_policy.idle_sweeps() });
        self.compiler.forget(&evicted);
        self.runtimes.forget(&mut self.unwinder, &evicted);
        self.unwinder.reclaim(&evicted);
        self.awaiting_room.retain(|binary| !evicted.contains(&binary.id));
        for binary in Vec::from_iter(self.awaiting_room.extract_if(.., |binary| binary.is_leased()))
        {
            self.load_table(binary);
        }
        self.hurried_sweeps = self.hurried_sweeps.saturating_sub(1);
        self.last_sweep = Instant::now();
        self.events.push(Event::Evicted(evicted));
    }
}

//! Applies perf's records and BPF's in the order of their times.

use std::sync::Arc;

use ehbpf_runtime::layout::Sample;
use foldhash::HashSet;

use super::{Observer, Tracker};
use crate::kernel::privileges;
use crate::process::AddressSpace;
use crate::process::records::Change;
use crate::sample::ring::{Message, Sampled};
use crate::sys::monotonic_ns;

pub enum Input {
    Change(Change),
    /// Records may be missing from here until this time.
    Gap(u64),
    Message(Message),
}

impl<O: Observer> Tracker<O> {
    /// Applies all that has happened up to now. A sample and the records that came before it are in
    /// different rings, so only what is older than the first read is sure to have all of its past.
    pub fn read(&mut self) {
        self.read_until(monotonic_ns());
    }

    pub fn read_until(&mut self, horizon: u64) {
        let mut inputs = std::mem::take(&mut self.early);
        inputs.extend(
            self.ring
                .drain(horizon)
                .into_iter()
                .map(|message| (message.time(), Input::Message(message))),
        );
        let drained = self.events.drain();
        inputs.extend(
            drained.changes.into_iter().map(|(time, change)| (time, Input::Change(change))),
        );
        inputs.extend(drained.gaps.into_iter().map(|(from, until)| (from, Input::Gap(until))));
        let lost_notices = self.unwinder.directory.lost_notices();
        if std::mem::replace(&mut self.lost_notices, lost_notices) != lost_notices {
            inputs.push((0, Input::Gap(monotonic_ns())));
        }
        inputs.sort_by_key(|&(time, _)| time);
        self.early = inputs.split_off(inputs.partition_point(|&(time, _)| time <= horizon));

        let mut hotplugged = HashSet::default();
        for (time, input) in inputs {
            match input {
                Input::Change(change) => self.apply(time, change),
                Input::Gap(until) => self.processes.lose_track(until),
                Input::Message(Message::Sampled(sampled, command_line)) => {
                    self.pass_on(sampled, command_line)
                }
                Input::Message(Message::Remap(notice)) => {
                    self.processes.remapped(
                        notice.subject,
                        &(notice.start..notice.start.saturating_add(notice.length)),
                    );
                }
                Input::Message(Message::Hotplug(notice)) => {
                    if hotplugged.insert(notice.subject) {
                        self.revive_cpu(notice.subject);
                    }
                }
            }
        }
    }

    fn apply(&mut self, time: u64, change: Change) {
        let Some(pid) = change.pid() else { return };
        let is_new_program = matches!(change, Change::Exec { .. } | Change::Forked { .. });
        let mapped = match &change {
            Change::Mapped { tid, region, .. } => Some((*tid, region.clone())),
            _ => None,
        };
        if is_new_program {
            self.events.probes.follow(pid);
            self.observer.program_ended(pid);
        }
        if let Some((tid, region)) = &mapped {
            self.events.probes.mapped(pid, *tid, time, region);
        }
        self.processes.apply(time, change, &mut self.binaries);
        if let Some((tid, region)) = mapped
            && self.processes.has_jit(pid, &region.addresses)
        {
            self.observer.mapped_jit(pid, tid, &region);
        }
        self.show_process(pid);
        self.changed.insert(pid, time);
    }

    fn pass_on(&mut self, sampled: Sampled, command_line: Option<Arc<[u8]>>) {
        let space = match &sampled {
            Sampled::Stack { sample, user, .. } => self.space_of_stack(sample, user),
            Sampled::Snapshot(snapshot) => self.space_of_snapshot(&snapshot.sample),
            Sampled::Repeat(_) | Sampled::Credit(_) | Sampled::Birth(_) => None,
        };
        if let Some(text) = command_line {
            self.processes.set_command_line(sampled.sample().pid, text);
        }
        let process = self.processes.get(sampled.sample().pid);
        self.observer.sampled(sampled, space.as_ref(), process, &mut self.binaries);
    }

    fn space_of_stack(&mut self, sample: &Sample, user: &[u64]) -> Option<AddressSpace> {
        let space = self.unwinder.directory.published(sample.generation).cloned();
        let space = space.or_else(|| {
            // BPF has found the files by itself, which is slower.
            let space = (!user.is_empty()).then(|| self.space_of(sample))??;
            self.unwinder.directory.publish(sample.generation, &space);
            Some(space)
        })?;
        if let Some(chunks) = &mut self.unwinder.chunks {
            chunks.want(&space, user, |binary| self.unwinder.directory.entry(binary));
        }
        Some(space)
    }

    fn space_of_snapshot(&mut self, sample: &Sample) -> Option<AddressSpace> {
        let space = self.space_of(sample);
        let directory = &mut self.unwinder.directory;
        let space = space.or_else(|| directory.published(sample.generation).cloned())?;
        directory.publish(sample.generation, &space);
        Some(space)
    }

    fn space_of(&mut self, sample: &Sample) -> Option<AddressSpace> {
        if !self.processes.is_tracked(sample.pid) {
            self.read_process(sample.pid);
        }
        self.processes.space_at(sample.pid, sample.time, sample.generation).cloned()
    }

    pub(super) fn read_process(&mut self, pid: u32) {
        let generation = || self.unwinder.directory.generation(pid);
        let read = self.processes.read(pid, &mut self.binaries, generation);
        // Any other failure is of a process that has exited.
        if read.is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied) {
            self.warnings.add(format!(
                "can't read the mappings of some processes, so their stacks are incomplete; {}",
                privileges::remedy(privileges::OTHER_USERS)
            ));
        }
        self.show_process(pid);
    }

    fn show_process(&mut self, pid: u32) {
        if let Some(process) = self.processes.get_mut(pid) {
            self.observer.saw_process(pid, process);
        }
    }

    fn revive_cpu(&mut self, cpu: u32) {
        if let Err(error) = self.events.revive_cpu(cpu) {
            self.warnings.add(format!("{error:#}"));
        }
        // It may have run without telling us anything.
        self.processes.lose_track(monotonic_ns());
    }
}

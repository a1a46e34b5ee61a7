//! Reads perf's records of forks, execs and mappings from every CPU's ring.
//!
//! Every process on the machine writes to those rings. If the target is only a few processes, a
//! dedicated thread discards the others' records. Otherwise they would crowd out the target's
//! whenever the recording is busy for a moment, as it is while it sets a probe.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use super::Members;
use crate::host::sys::perf::Ring;
use crate::host::sys::{monotonic_ns, raise_priority, wait};
use crate::process::records::{self, Change};

/// A pid is not reused within this time, so a fork record this recent still describes its child.
const FRESH_FORK_NS: u64 = 100_000_000;
/// When this many of the target's records are waiting, the thread stops reading and lets the rings
/// overflow.
const MAX_BACKLOG: usize = 1 << 17;

#[derive(Default)]
pub struct Drained {
    pub changes: Vec<(u64, Change)>,
    /// Spans of time in which records may have been dropped.
    pub gaps: Vec<(u64, u64)>,
    pub bytes: u64,
    /// Whether the kernel has throttled a clock event.
    pub was_throttled: bool,
}

pub struct SideBand {
    shared: Arc<SideBandReader>,
    /// The eventfd that tells the filtering thread to exit, and that thread. It discards other
    /// processes' records.
    filter: Option<(Arc<OwnedFd>, JoinHandle<()>)>,
}

struct SideBandReader {
    rings: Vec<Ring>,
    members: Members,
    /// The records that have been read but not yet taken. Whoever reads the rings holds this lock.
    backlog: Mutex<Drained>,
}

impl SideBand {
    pub fn new(rings: Vec<Ring>, members: Members) -> io::Result<Self> {
        let shared = Arc::new(SideBandReader { rings, members, backlog: Mutex::default() });
        if !shared.members.is_inherited() {
            return Ok(Self { shared, filter: None });
        }
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let (theirs, stopped) = (shared.clone(), stop.clone());
        let thread = thread::Builder::new().name("ehbpf-records".into());
        let thread = thread.spawn(move || theirs.filter_until(&stopped))?;
        Ok(Self { shared, filter: Some((stop, thread)) })
    }

    /// Returns the rings, indexed by CPU.
    pub fn rings(&self) -> &[Ring] {
        &self.shared.rings
    }

    /// Returns the rings that the caller should poll. With a filtering thread there are none, since
    /// BPF then wakes the caller for the target's records.
    pub fn unfiltered_rings(&self) -> &[Ring] {
        if self.filter.is_some() { &[] } else { self.rings() }
    }

    /// Returns all the records so far that may be the target's.
    pub fn drain(&self) -> Drained {
        let mut backlog = self.shared.lock();
        self.shared.read_into(&mut backlog);
        std::mem::take(&mut backlog)
    }
}

impl Drop for SideBand {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.filter.take() {
            // The write fails only if the eventfd is full, and the thread's panic would have been
            // printed already.
            let _ = rustix::io::write(&stop, &1u64.to_ne_bytes());
            let _ = thread.join();
        }
    }
}

impl SideBandReader {
    fn lock(&self) -> MutexGuard<'_, Drained> {
        self.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn filter_until(&self, stop: &OwnedFd) {
        raise_priority();
        while !wait([stop.as_fd()], Duration::ZERO) {
            wait(self.rings.iter().map(Ring::as_fd).chain([stop.as_fd()]), Duration::MAX);
            let mut backlog = self.lock();
            if backlog.changes.len() < MAX_BACKLOG {
                self.read_into(&mut backlog);
            }
        }
    }

    fn read_into(&self, drained: &mut Drained) {
        let (mut bytes, mut changes) = (Vec::new(), Vec::new());
        for ring in &self.rings {
            bytes.clear();
            let unbroken = ring.drain(&mut bytes);
            drained.bytes += bytes.len() as u64;
            changes.extend(records::parse(&bytes));
            if let Some(unbroken) = unbroken {
                let last = records::parse(&bytes[..unbroken]).last();
                let from = last.map_or(0, |(time, _)| time);
                drained.gaps.push((from, monotonic_ns()));
            }
        }
        drained.was_throttled |= changes.iter().any(|(_, change)| *change == Change::Throttled);
        if self.members.is_inherited() {
            changes.sort_by_key(|&(time, _)| time);
            changes.retain(|(time, change)| self.is_of_target(*time, change));
        }
        drained.changes.append(&mut changes);
    }

    fn is_of_target(&self, time: u64, change: &Change) -> bool {
        let Change::Forked { parent, child } = *change else {
            return change.pid().is_some_and(|pid| self.members.contains(pid));
        };
        // The fork record comes before the BPF hook that adds the child, so we add it here too.
        // From Linux 7.0 that hook is also skipped while another task is preempted in it.
        let is_inherited = self.members.contains(parent);
        if is_inherited && monotonic_ns().saturating_sub(time) < FRESH_FORK_NS {
            self.members.add(child);
        }
        is_inherited
    }
}

//! Keeps the kernel's maps in step with a target's processes, a round each time that there is news.

mod follower;
mod inputs;
mod setting;
mod start;
mod upkeep;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::HashMap;

pub use follower::Follower;
pub use setting::{Setting, load_unwinder};

use crate::attach::Unwinder;
use crate::attach::events::Events;
use crate::binary::{Binaries, Binary};
use crate::pace::Pace;
use crate::process::region::Region;
use crate::process::{AddressSpace, Process, Processes};
use crate::sample::ring::{Ring, Sampled};
use crate::sys::wait;
use crate::warnings::Warnings;
use inputs::Input;

/// A mapping's record comes a moment before its generation, so we look again after this long.
const SETTLING: Duration = Duration::from_millis(1);
/// New stacks say which chunks to load, but wake nobody.
const CHUNK_DEMAND_INTERVAL: Duration = Duration::from_millis(20);

/// Is told what a tracker learns, in the order in which it happened.
pub trait Observer {
    /// `space` is `None` if the mappings of that moment aren't known.
    fn sampled(
        &mut self,
        _sampled: Sampled,
        _space: Option<&AddressSpace>,
        _process: Option<&Process>,
        _binaries: &mut Binaries,
    ) {
    }

    /// A living process has been read, or has changed.
    fn saw_process(&mut self, _pid: u32, _process: &mut Process) {}

    /// Thread `tid` has mapped code that is no binary's.
    fn mapped_jit(&mut self, _pid: u32, _tid: u32, _region: &Region) {}

    /// The process has exited or called exec, or its pid has gone to another.
    fn program_ended(&mut self, _pid: u32) {}

    /// More binaries have been compiled.
    fn compiled(&mut self, _binaries: &mut Binaries) {}
}

pub struct Tracker<O> {
    pub observer: O,
    pub events: Events,
    pub unwinder: Unwinder,
    pub binaries: Binaries,
    warnings: Warnings,
    ring: Ring,
    pub processes: Processes,
    /// What has been read, but is later than something that may not have been.
    early: Vec<(u64, Input)>,
    /// Processes whose mappings have just changed, and when.
    changed: HashMap<u32, u64>,
    /// Compiled, but with no room in the kernel yet.
    unplaced: Vec<Arc<Binary>>,
    last_sweep: Instant,
    hurried_sweeps: u32,
    lost_notices: u64,
    pace: Pace,
}

impl<O: Observer> Tracker<O> {
    pub fn new(
        observer: O,
        events: Events,
        mut unwinder: Unwinder,
        binaries: Binaries,
        pace: Pace,
    ) -> Result<Self> {
        let mut warnings = Warnings::default();
        warnings.extend(unwinder.take_warning());
        Ok(Self {
            observer,
            events,
            ring: Ring::new(unwinder.ring()?),
            unwinder,
            binaries,
            warnings,
            processes: Processes::default(),
            early: Vec::new(),
            changed: HashMap::default(),
            unplaced: Vec::new(),
            last_sweep: Instant::now(),
            hurried_sweeps: 0,
            lost_notices: 0,
            pace,
        })
    }

    /// Takes on a process that was there before us. Gives its mappings, unless it is a kernel
    /// thread or has exited.
    pub fn adopt(&mut self, pid: u32) -> Option<&AddressSpace> {
        self.unwinder.members.add(pid);
        if !self.processes.is_tracked(pid) {
            self.read_process(pid);
        }
        let space = self.processes.space(pid)?;
        self.unwinder.directory.follow(pid);
        self.changed.entry(pid).or_insert(0);
        Some(space)
    }

    pub fn wait_for_tables(&mut self) {
        while self.binaries.is_compiling() {
            wait([self.binaries.descriptor()], Duration::MAX);
            self.load_tables();
        }
    }

    /// Each of these becomes readable when there is something to catch up with.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.events.descriptors().chain([self.ring.as_fd(), self.binaries.descriptor()])
    }

    /// How long we may sleep if none of them does.
    pub fn patience(&self) -> Duration {
        if !self.early.is_empty() {
            Duration::ZERO
        } else if !self.changed.is_empty() {
            SETTLING
        } else if self.unwinder.chunks.is_some() {
            CHUNK_DEMAND_INTERVAL
        } else {
            self.until_sweep()
        }
    }

    pub fn bytes_from_kernel(&self) -> u64 {
        self.ring.bytes_read + self.events.bytes_read
    }

    /// Takes the warnings since the last call.
    pub fn take_warnings(&mut self) -> Vec<String> {
        [self.warnings.take(), self.binaries.take_warnings()].concat()
    }
}

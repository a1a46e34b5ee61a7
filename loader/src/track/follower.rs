//! Keeps the maps filled for somebody else's program. That sends no snapshot to say what it lacks,
//! so each of the target's processes is published, and each binary compiled, unasked.

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ehbpf_runtime::Config;
use foldhash::HashSet;
use rustix::process::Rlimit;

use super::{Observer, Setting, Tracker, load_unwinder};
use crate::attach::Unwinder;
use crate::attach::events::Events;
use crate::binary::libraries::with_libraries;
use crate::binary::{Binaries, Binary};
use crate::cache::Cache;
use crate::pace::Pace;
use crate::process::{self, Code, procfs};
use crate::sys::wait;
use crate::target::{Target, find_program};

/// How often to look at processes whose mappings can change with no record: after `mremap`, or
/// when BPF meets a JIT's new code.
const RECHECK_INTERVAL: Duration = Duration::from_millis(20);
/// Past this many, a warning may be given again.
const MAX_REPORTED: usize = 10_000;

/// The observer for somebody else's program, which keeps its stacks to itself.
struct Embedder;

impl Observer for Embedder {}

pub struct Follower {
    tracker: Tracker<Embedder>,
    target: Target,
    members: HashSet<u32>,
    /// The members since [`Self::turn`] last returned.
    newcomers: Vec<u32>,
    /// The members that are to be looked at again.
    restless: HashSet<u32>,
    last_recheck: Instant,
    /// As the model had it when the members were last listed.
    blind_until: u64,
    reported: HashSet<String>,
    /// Never evicted.
    _preloaded: Vec<Arc<Binary>>,
}

impl Follower {
    /// Returns once the target's present processes and `preload` are in the maps. `config` is an
    /// object's.
    pub fn start(
        target: Target,
        config: Config,
        cache: Arc<Cache>,
        preload: &[PathBuf],
    ) -> Result<Self> {
        let mut programs = preload.iter().map(|path| find(path)).collect::<Result<Vec<_>>>()?;
        if let Target::Executable(path, _) = &target {
            programs.push(path.clone());
        }
        let pace = if target.is_system_wide() { Pace::OnDemand } else { Pace::Eager };
        let mut binaries = Binaries::new(pace, cache, &[])?;
        if let Target::Command(command) = &target {
            command.binaries().into_iter().for_each(|path| binaries.prepare(path));
        }
        for path in programs.iter().flat_map(|program| with_libraries(program)) {
            binaries.prepare(path);
        }
        let _preloaded = binaries.all();
        // The object has fixed all else.
        let Setting { kernel, page_bytes, pointer_auth_mask, namespace, filter } =
            Setting::of(&target)?;
        let config = Config {
            kernel,
            page_bytes,
            pointer_auth_mask,
            namespace,
            filter,
            own_pid: std::process::id(),
            has_command: matches!(target, Target::Command(_)),
            ..config
        };
        let unwinder = load_unwinder(&target, config, u64::MAX)?;
        let events = Events::new(Default::default(), unwinder.members.clone(), pace)?;
        let mut tracker = Tracker::new(Embedder, events, unwinder, binaries, pace)?;
        let pids = tracker.watch(&target)?;
        let mut follower = Self {
            tracker,
            target,
            members: HashSet::default(),
            newcomers: Vec::new(),
            restless: HashSet::default(),
            last_recheck: Instant::now(),
            blind_until: 0,
            reported: HashSet::default(),
            _preloaded,
        };
        pids.into_iter().for_each(|pid| follower.adopt(pid));
        follower.tracker.wait_for_tables();
        follower.catch_up();
        follower.newcomers.clear();
        Ok(follower)
    }

    pub fn unwinder(&self) -> &Unwinder {
        &self.tracker.unwinder
    }

    /// Starts the target, if it is a command.
    pub fn start_command(&mut self, descriptor_limit: Rlimit) -> Result<Option<Child>> {
        let Target::Command(command) = &self.target else { return Ok(None) };
        self.tracker.start_command(command, descriptor_limit).map(Some)
    }

    /// Sleeps until there is work, one of `others` is readable or `patience` is over, and does it.
    /// Gives the processes that have joined the target.
    pub fn turn<'a>(
        &mut self,
        others: impl IntoIterator<Item = BorrowedFd<'a>>,
        patience: Duration,
    ) -> Vec<u32> {
        let mut patience = patience.min(self.tracker.patience());
        if !self.restless.is_empty() {
            patience = patience.min(RECHECK_INTERVAL.saturating_sub(self.last_recheck.elapsed()));
        }
        let mut descriptors: Vec<BorrowedFd<'_>> = others.into_iter().collect();
        descriptors.extend(self.tracker.descriptors());
        wait(descriptors, patience);
        self.catch_up();
        std::mem::take(&mut self.newcomers)
    }

    fn catch_up(&mut self) {
        let is_sweep_due = self.tracker.until_sweep().is_zero();
        self.tracker.read();
        let mut pids = self.target.among(self.tracker.changed.keys().copied().collect());
        let blind_until = self.tracker.processes.blind_until();
        // Nor does any record say that a process has moved to another cgroup.
        if std::mem::replace(&mut self.blind_until, blind_until) != blind_until
            || (is_sweep_due && matches!(self.target, Target::Cgroup(_)))
        {
            pids.extend(if self.target.is_system_wide() {
                self.target.present_pids()
            } else {
                procfs::with_descendants(&Vec::from_iter(self.members.iter().copied()))
            });
        }
        if self.last_recheck.elapsed() >= RECHECK_INTERVAL {
            pids.extend(self.restless.drain());
            self.last_recheck = Instant::now();
        }
        pids.into_iter().for_each(|pid| self.adopt(pid));
        self.tracker.load_tables();
        self.tracker.publish_changes();
        if is_sweep_due {
            self.members.retain(|&pid| process::exists(pid));
            self.restless.retain(|pid| self.members.contains(pid));
            self.tracker.sweep();
        }
        let processes = &self.tracker.processes;
        self.restless.extend(self.members.iter().filter(|&&pid| !processes.is_tracked(pid)));
    }

    /// Has a process's binaries compiled, and its mappings published if they aren't.
    fn adopt(&mut self, pid: u32) {
        let Some(space) = self.tracker.adopt(pid).cloned() else { return };
        if self.members.insert(pid) {
            self.newcomers.push(pid);
        }
        for mapping in space.mappings() {
            match &mapping.code {
                Code::Binary { binary, .. } => self.tracker.binaries.compile(binary),
                Code::Jit => _ = self.restless.insert(pid),
            }
        }
    }

    /// Each warning is given once.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let mut warnings = self.tracker.take_warnings();
        if self.reported.len() > MAX_REPORTED {
            self.reported.clear();
        }
        warnings.retain(|warning| self.reported.insert(warning.clone()));
        warnings
    }
}

/// A file to preload, by its path or as a shell would find it.
fn find(path: &Path) -> Result<PathBuf> {
    let found = Some(path.to_owned()).filter(|path| path.is_file());
    found
        .or_else(|| find_program(path.as_os_str()).filter(|path| path.is_file()))
        .with_context(|| format!("can't preload {}: there is no such file", path.display()))
}

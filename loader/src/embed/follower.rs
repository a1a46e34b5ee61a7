//! Keeps the maps filled for somebody else's BPF program.
//!
//! That program sends no snapshots, so we never learn which tables it lacks. So each of the
//! target's processes is published, and each of its binaries is compiled, in advance.

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ehbpf_compiler::Analysis;
use ehbpf_runtime::Config;
use foldhash::HashSet;
use rustix::process::Rlimit;

use crate::binary::cache::ArtifactCache;
use crate::binary::libraries::with_libraries;
use crate::binary::{Lease, LoadPolicy};
use crate::host::Warnings;
use crate::maps::KernelUnwinder;
use crate::probe::Probes;
use crate::process::target::{Target, find_program};
use crate::process::{self, procfs};
use crate::track::{Environment, Event, Preloader, Tracker, load_unwinder};

/// Some changes of mappings send no record: `mremap`, and BPF meeting a JIT's new code. The
/// processes that may have them are polled this often.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Follower {
    tracker: Tracker,
    target: Target,
    members: HashSet<u32>,
    /// The processes that have joined since [`Self::turn`] last returned.
    newcomers: Vec<u32>,
    /// The members that the next poll looks at.
    polled: HashSet<u32>,
    last_poll: Instant,
    /// These leases keep the preloaded binaries from ever being evicted.
    _preloaded: Vec<Lease>,
}

impl Follower {
    /// Starts to follow the target, and returns once its existing processes and `preload` are in
    /// the maps. `config` must be the one that `ehbpf.bpf.o` was generated with.
    pub fn start(
        target: Target,
        config: Config,
        cache: Arc<ArtifactCache>,
        preload: &[PathBuf],
        warnings: &Warnings,
    ) -> Result<Self> {
        let mut programs = preload.iter().map(|path| find(path)).collect::<Result<Vec<_>>>()?;
        if let Target::Executable(path, _) = &target {
            programs.push(path.clone());
        }
        let load_policy =
            if target.is_system_wide() { LoadPolicy::OnDemand } else { LoadPolicy::Eager };
        // An embedder's walk sends no snapshots, so nothing would ask for more rules later.
        let mut preloader = Preloader::new(&target, load_policy, Analysis::UpFront, cache, &[])?;
        for path in programs.iter().flat_map(|program| with_libraries(program)) {
            preloader.add_path(path);
        }
        let _preloaded = std::mem::take(&mut preloader.leases);
        // All the other fields were fixed when the object was generated.
        let Environment { kernel, page_bytes, pointer_auth_mask, namespace, filter } =
            Environment::of(&target)?;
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
        let unwinder = load_unwinder(&target, config, u64::MAX, warnings)?;
        let mut tracker = Tracker::new(preloader, unwinder, Probes::default(), warnings)?;
        let pids = tracker.watch(&target)?;
        let mut follower = Self {
            tracker,
            target,
            members: HashSet::default(),
            newcomers: Vec::new(),
            polled: HashSet::default(),
            last_poll: Instant::now(),
            _preloaded,
        };
        pids.into_iter().for_each(|pid| follower.adopt(pid));
        follower.tracker.wait_for_tables();
        follower.round();
        follower.newcomers.clear();
        Ok(follower)
    }

    pub fn unwinder(&self) -> &KernelUnwinder {
        &self.tracker.unwinder
    }

    /// Starts the target, if it is a command.
    pub fn start_command(&mut self, descriptor_limit: Rlimit) -> Result<Option<Child>> {
        let Target::Command(command) = &self.target else { return Ok(None) };
        self.tracker.start_command(command, descriptor_limit).map(Some)
    }

    /// Sleeps until there is work, one of `others` is readable or `timeout` has passed, and runs a
    /// round. Returns the processes that have joined the target.
    pub fn turn<'a>(
        &mut self,
        others: impl IntoIterator<Item = BorrowedFd<'a>>,
        mut timeout: Duration,
    ) -> Vec<u32> {
        if !self.polled.is_empty() {
            timeout = timeout.min(POLL_INTERVAL.saturating_sub(self.last_poll.elapsed()));
        }
        self.tracker.sleep(others, timeout);
        self.round();
        std::mem::take(&mut self.newcomers)
    }

    fn round(&mut self) {
        if self.last_poll.elapsed() >= POLL_INTERVAL {
            std::mem::take(&mut self.polled).into_iter().for_each(|pid| self.adopt(pid));
            self.last_poll = Instant::now();
        }
        let (mut changed, mut must_list) = (HashSet::default(), false);
        for event in self.tracker.round() {
            match event {
                Event::Started { pid } | Event::Mapped { pid, .. } => _ = changed.insert(pid),
                Event::Gap => must_list = true,
                Event::Evicted(_) => {
                    self.members.retain(|&pid| process::exists(pid));
                    self.polled.retain(|pid| self.members.contains(pid));
                    // No record says that a process has moved to another cgroup.
                    must_list |= matches!(self.target, Target::Cgroup(_));
                }
                _ => {}
            }
        }
        let mut pids = self.target.among(Vec::from_iter(changed));
        if must_list {
            pids.extend(if self.target.is_system_wide() {
                self.target.present_pids()
            } else {
                procfs::with_descendants(&Vec::from_iter(self.members.iter().copied()))
            });
        }
        pids.into_iter().for_each(|pid| self.adopt(pid));
        let processes = &self.tracker.processes;
        self.polled.extend(self.members.iter().filter(|&&pid| !processes.is_tracked(pid)));
    }

    /// Requests the tables of a process's binaries. The next round publishes its mappings.
    fn adopt(&mut self, pid: u32) {
        let Some(space) = self.tracker.adopt(pid).cloned() else { return };
        if self.members.insert(pid) {
            self.newcomers.push(pid);
        }
        for mapping in space.extents().iter() {
            match mapping.binary() {
                Some(binary) => self.tracker.compiler.request(binary),
                None => _ = self.polled.insert(pid),
            }
        }
    }
}

/// Finds a file to preload, by its path or as a shell would.
fn find(path: &Path) -> Result<PathBuf> {
    let found = Some(path.to_owned()).filter(|path| path.is_file());
    found
        .or_else(|| find_program(path.as_os_str()).filter(|path| path.is_file()))
        .with_context(|| format!("can't preload {}: there is no such file", path.display()))
}

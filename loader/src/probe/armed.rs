//! A probe point whose kernel event is defined, with the BPF programs to run there.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use ehbpf_runtime::usdt;
use foldhash::HashSet;

use super::Point;
use super::thread_events::ThreadEvents;
use super::tracefs::{Definition, Tracefs};
use crate::host::sys::bpf::link_perf_event;
use crate::host::sys::perf::PerfEvent;
use crate::host::sys::trace_event::{self, TaskScope};
use crate::maps::{SpecSlot, Specs};
use crate::process::procfs;

/// The kernel's internal "not supported" error, for which libc has no name.
const ENOTSUPP: i32 = 524;
/// The most passes over a target's threads. A target that keeps starting threads has new ones in
/// every pass, but by the last pass they are the children of watched threads.
const MAX_PASSES: usize = 8;
/// When there are this many anchors, those of processes that have exited are first pruned.
const MIN_ANCHORS_TO_PRUNE: usize = 16;

/// Whether this kernel has been found to need anchors. See [`Armed::follow`].
static NEEDS_ANCHORS: AtomicBool = AtomicBool::new(false);

/// The kernel resources of one point. Dropping it detaches the programs, lowers the semaphores,
/// removes the event and frees the spec, in the order of the fields.
pub struct Armed {
    links: Vec<OwnedFd>,
    events: Vec<PerfEvent>,
    threads: ThreadEvents,
    anchors: ThreadEvents,
    _definition: Option<Definition>,
    _spec: Option<SpecSlot>,
    /// The programs that have no link yet.
    programs: Vec<OwnedFd>,
    cookie: u64,
    id: u64,
    is_in_kernel: bool,
    is_inherited: bool,
    anchors_until_pruning: usize,
}

impl Armed {
    /// Defines the point's event. Nothing is probed until [`watch`](Self::watch) selects some
    /// tasks.
    pub fn new(point: &Point, specs: &Specs, program: BorrowedFd<'_>, cookie: u32) -> Result<Self> {
        let spec = point.spec.as_ref().map(|spec| specs.insert(spec)).transpose()?;
        let cookie = usdt::cookie(spec.as_ref().map_or(0, |spec| spec.id), cookie);
        Ok(Self { _spec: spec, ..Self::with_programs(point, &[program], cookie)? })
    }

    /// Like [`Self::new`], with no spec. The programs run in this order at each hit.
    pub(super) fn with_programs(
        point: &Point,
        programs: &[BorrowedFd<'_>],
        cookie: u64,
    ) -> Result<Self> {
        let programs = programs.iter().map(BorrowedFd::try_clone_to_owned);
        let programs = programs.collect::<io::Result<_>>()?;
        let (id, _definition) = Tracefs::open()?.define(point)?;
        Ok(Self {
            links: Vec::new(),
            events: Vec::new(),
            threads: ThreadEvents::default(),
            anchors: ThreadEvents::default(),
            _definition,
            _spec: None,
            programs,
            cookie,
            id,
            is_in_kernel: point.kind.is_in_kernel(),
            is_inherited: false,
            anchors_until_pruning: MIN_ANCHORS_TO_PRUNE,
        })
    }

    /// Sets the breakpoints in these tasks too. One call with `TaskScope::Machine` covers the
    /// machine. A kprobe or a tracepoint runs the program in every task, from the first call on.
    pub fn watch(&mut self, scope: TaskScope) -> io::Result<()> {
        self.link(scope)?;
        if !self.is_in_kernel && !matches!(scope, TaskScope::Machine) {
            self.is_inherited = true;
            self.events.push(inherited(self.id, scope)?);
        }
        Ok(())
    }

    /// Sets the breakpoints in any number of threads. Threads that have exited are left out.
    pub fn watch_threads(&mut self, tids: &[u32]) -> io::Result<()> {
        for &tid in tids {
            match self.link(TaskScope::Thread(tid)) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                linked => linked?,
            }
        }
        if self.is_in_kernel {
            return Ok(());
        }
        self.is_inherited = true;
        let id = self.id;
        self.threads.open(tids, move |tid| inherited(id, TaskScope::Thread(tid)))
    }

    /// Links the programs that have no link yet. One link is enough: the kernel keeps a program
    /// with the trace event, and runs it for every perf event that is opened on that.
    fn link(&mut self, scope: TaskScope) -> io::Result<()> {
        while let Some(program) = self.programs.first() {
            let event = trace_event::uninherited(self.id, scope).map_err(explain)?;
            // The link holds the perf event open.
            self.links.push(link_perf_event(program.as_fd(), event.as_fd(), self.cookie)?);
            self.programs.remove(0);
        }
        Ok(())
    }

    /// Keeps the breakpoints in a new process. Call it as soon as a watched task has started one.
    ///
    /// A process has the breakpoints while some perf event targets one of its threads. Before Linux
    /// 6.12 the kernel may swap a parent's inherited event with a child's, which then exits with
    /// it. So each process gets one more event that is never inherited, its *anchor*.
    pub fn follow(&mut self, pid: u32) {
        if !self.is_inherited || !NEEDS_ANCHORS.load(Ordering::Relaxed) {
            return;
        }
        if self.anchors_until_pruning == 0 {
            let left = self.anchors.retain(crate::process::exists);
            self.anchors_until_pruning = left.max(MIN_ANCHORS_TO_PRUNE);
        }
        self.anchors_until_pruning -= 1;
        let id = self.id;
        // If this fails, the process still has the event that it inherited.
        let _ = self
            .anchors
            .open(&[pid], move |pid| trace_event::uninherited(id, TaskScope::Thread(pid)));
    }
}

/// Sets the breakpoints in these processes, and in all that descend from them, now or later.
pub fn watch_processes(armed: &mut [Armed], roots: &[u32]) -> Result<()> {
    // A thread that a watched thread starts inherits its events. Any other thread that starts while
    // we are busy is found by the next pass.
    let (mut seen_threads, mut seen_processes) = (HashSet::default(), HashSet::default());
    for _ in 0..if armed.is_empty() { 0 } else { MAX_PASSES } {
        let mut pids = procfs::with_descendants(roots);
        pids.retain(|&pid| pid != std::process::id() || roots.contains(&pid));
        let mut tids: Vec<u32> = pids.iter().copied().flat_map(procfs::threads).collect();
        tids.retain(|&tid| seen_threads.insert(tid));
        if tids.is_empty() {
            break;
        }
        pids.retain(|&pid| seen_processes.insert(pid));
        for armed in armed.iter_mut() {
            armed.watch_threads(&tids).context("can't set the probes in the target's threads")?;
            pids.iter().for_each(|&pid| armed.follow(pid));
        }
    }
    Ok(())
}

fn inherited(id: u64, scope: TaskScope) -> io::Result<PerfEvent> {
    if !NEEDS_ANCHORS.load(Ordering::Relaxed) {
        match trace_event::unswapped(id, scope) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                NEEDS_ANCHORS.store(true, Ordering::Relaxed);
            }
            event => return event.map_err(explain),
        }
    }
    trace_event::inherited(id, scope).map_err(explain)
}

fn explain(error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(ENOTSUPP) => io::Error::other("the kernel can't probe that instruction"),
        _ => error,
    }
}

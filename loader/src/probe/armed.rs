//! A point with a program on it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::Result;
use ehbpf_runtime::usdt;
use rustc_hash::FxHashMap;

use super::kept::KeptEvent;
use super::specs::Lease;
use super::tracefs::{Definition, Tracefs};
use super::{Kind, Point, Specs};
use crate::sys::bpf::link_perf_event;
use crate::sys::trace_event::{self, Scope};

/// The kernel's own "not supported", for which libc has no name.
const ENOTSUPP: i32 = 524;

/// Dropping it detaches the program, lowers the semaphores, removes the event and frees the spec,
/// in the order of the fields.
pub struct Armed {
    _link: Option<OwnedFd>,
    events: Vec<KeptEvent>,
    /// By pid, on a kernel that needs them: see [`Self::follow`].
    anchors: Option<FxHashMap<u32, KeptEvent>>,
    _definition: Option<Definition>,
    spec: Option<Lease>,
    program: OwnedFd,
    cookie: u32,
    id: u64,
    kind: Kind,
}

impl Armed {
    /// Defines the event. Nothing is probed until [`watch`](Self::watch) says whom.
    pub fn new(point: &Point, specs: &Specs, program: BorrowedFd<'_>, cookie: u32) -> Result<Self> {
        let spec = point.spec.as_ref().map(|spec| specs.insert(spec)).transpose()?;
        let program = program.try_clone_to_owned()?;
        let (id, _definition) = Tracefs::open()?.define(point)?;
        let kind = point.kind;
        Ok(Self {
            _link: None,
            events: Vec::new(),
            anchors: None,
            _definition,
            spec,
            program,
            cookie,
            id,
            kind,
        })
    }

    /// Sets the breakpoints in these tasks too. One call with `Scope::Machine` covers the machine.
    /// A kprobe or a tracepoint runs the program in every task, from the first call on.
    pub fn watch(&mut self, scope: Scope) -> io::Result<()> {
        let explain = |error: io::Error| match error.raw_os_error() {
            Some(ENOTSUPP) => io::Error::other("the kernel can't probe that instruction"),
            _ => error,
        };
        // The kernel keeps the program with the trace event, and runs it for all that open it.
        if self.events.is_empty() {
            let event = trace_event::alone(self.id, scope).map_err(explain)?;
            let cookie = usdt::cookie(self.spec.as_ref().map_or(0, |spec| spec.id), self.cookie);
            self._link = Some(link_perf_event(self.program.as_fd(), event.as_fd(), cookie)?);
            self.events.push(KeptEvent::new(event));
        }
        if !self.kind.is_in_kernel() && !matches!(scope, Scope::Machine) {
            let event = match trace_event::unswapped(self.id, scope) {
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                    self.anchors.get_or_insert_default();
                    trace_event::inherited(self.id, scope)
                }
                event => event,
            };
            self.events.push(KeptEvent::new(event.map_err(explain)?));
        }
        Ok(())
    }

    /// To be called as soon as a watched task has started a process.
    ///
    /// A process has the breakpoints while some event names one of its threads. Before Linux 6.12,
    /// a child can exit with its parent's inherited event, so each process gets one more.
    pub fn follow(&mut self, pid: u32) {
        let Some(anchors) = &mut self.anchors else { return };
        if anchors.len() == anchors.capacity() {
            anchors.retain(|&pid, _| crate::process::exists(pid));
            anchors.reserve(anchors.len());
        }
        // It may be gone already.
        let event = trace_event::alone(self.id, Scope::Thread(pid));
        anchors.extend(event.map(|event| (pid, KeptEvent::new(event))));
    }
}

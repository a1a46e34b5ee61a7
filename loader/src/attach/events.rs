//! The perf events on a target: the clock that samples it, its probes, and the side band that follows it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use rustc_hash::{FxHashMap, FxHashSet};

use super::sizes::suits_any_page;
use crate::kernel::{self, privileges};
use crate::pace::Pace;
use crate::probe::Probes;
use crate::process::procfs;
use crate::process::records::{self, Change};
use crate::sys::monotonic_ns;
use crate::sys::perf::{Event, Ring, Scope};

const RING_BYTES: usize = 256 << 10;
/// For a CPU that is off line now, and most likely stays so.
const SPARE_RING_BYTES: usize = 64 << 10;
const _: () = assert!(suits_any_page(RING_BYTES) && suits_any_page(SPARE_RING_BYTES));

pub struct Events {
    clock: Option<Clock>,
    pub probes: Probes,
    rings: Vec<Ring>,
    /// By thread or, for the whole machine, by CPU.
    watches: FxHashMap<u32, Watch>,
    backlog: Drained,
    pub bytes_read: u64,
}

pub struct Clock {
    pub program: OwnedFd,
    pub period_ns: u64,
}

struct Watch {
    clock: Option<Event>,
    _side_band: Vec<Event>,
}

#[derive(Default)]
pub struct Drained {
    pub changes: Vec<(u64, Change)>,
    /// Spans of time in which records may have been dropped.
    pub gaps: Vec<(u64, u64)>,
}

impl Events {
    pub fn new(clock: Option<Clock>, probes: Probes, pace: Pace) -> Result<Self> {
        Ok(Self {
            clock,
            probes,
            rings: open_rings(pace)?,
            watches: FxHashMap::default(),
            backlog: Drained::default(),
            bytes_read: 0,
        })
    }

    /// Follows the command that `start` starts, from its first instruction.
    pub fn watch_command<T: Send>(
        &mut self,
        start: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        let mut probes = std::mem::take(&mut self.probes);
        let started = probes.start_command(|| {
            let watch = self.open(Scope::NextCommand, None).map_err(explain)?;
            self.watches.insert(0, watch);
            start()
        });
        self.probes = probes;
        started
    }

    /// Follows these processes and their descendants, and gives the pids of all of them.
    pub fn watch_processes(&mut self, roots: &[u32]) -> Result<Vec<u32>> {
        // A thread that is started by a watched one has inherited its events. Any other, started
        // while we were busy, turns up in the next pass.
        let mut seen = FxHashSet::default();
        loop {
            let mut pids = procfs::with_descendants(roots);
            pids.retain(|&pid| pid != std::process::id() || roots.contains(&pid));
            let tids: Vec<u32> = pids.iter().flat_map(|&pid| procfs::threads(pid)).collect();
            self.backlog = self.drain();
            seen.extend(self.backlog.changes.iter().filter_map(|(_, change)| match *change {
                Change::Forked { child: tid, .. } | Change::ThreadStarted { tid } => Some(tid),
                _ => None,
            }));
            let watched = self.watches.len();
            for tid in tids.into_iter().filter(|&tid| seen.insert(tid)) {
                match self.open(Scope::Thread(tid), None) {
                    Ok(watch) => drop(self.watches.insert(tid, watch)),
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    Err(error) => {
                        return Err(explain(error).context(format!("can't profile thread {tid}")));
                    }
                }
            }
            if self.watches.len() == watched {
                self.probes.watch_processes(&pids)?;
                return Ok(pids);
            }
        }
    }

    /// Follows whatever runs on each CPU that is on line.
    pub fn watch_cpus(&mut self) -> Result<()> {
        (0..self.rings.len() as u32).try_for_each(|cpu| self.watch_cpu(cpu))?;
        self.probes.watch_machine()
    }

    /// A CPU's events don't come back with it, so this is due whenever it may have come on line.
    pub fn revive_cpu(&mut self, cpu: u32) -> Result<()> {
        self.watch_cpu(cpu)?;
        self.watches
            .get(&cpu)
            .and_then(|watch| watch.clock.as_ref())
            .map_or(Ok(()), Event::enable)
            .context("can't start sampling")
    }

    fn watch_cpu(&mut self, cpu: u32) -> Result<()> {
        self.watches.remove(&cpu);
        match self.open(Scope::Cpu, Some(cpu)) {
            Ok(watch) => drop(self.watches.insert(cpu, watch)),
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
            Err(error) => return Err(explain(error).context(format!("can't profile CPU {cpu}"))),
        }
        Ok(())
    }

    fn open(&self, scope: Scope, cpu: Option<u32>) -> io::Result<Watch> {
        let rings = self.rings.iter().filter(|ring| cpu.is_none_or(|cpu| cpu == ring.cpu()));
        let side_band: Vec<_> =
            rings.map(|ring| Event::side_band(scope, ring)).collect::<io::Result<_>>()?;
        if !matches!(scope, Scope::NextCommand) {
            side_band.iter().try_for_each(Event::enable)?;
        }
        // Last, so that we hear of each thread that inherits it, and don't give that a second.
        let clock =
            |clock: &Clock| Event::cpu_clock(scope, cpu, clock.period_ns, clock.program.as_fd());
        let clock = self.clock.as_ref().map(clock).transpose()?;
        Ok(Watch { clock, _side_band: side_band })
    }

    pub fn start_sampling(&self) -> Result<()> {
        self.clocks().try_for_each(Event::enable).context("can't start sampling")
    }

    pub fn stop_sampling(&self) {
        for clock in self.clocks() {
            // Fails only for an event that is dead already.
            let _ = clock.disable();
        }
    }

    fn clocks(&self) -> impl Iterator<Item = &Event> {
        self.watches.values().filter_map(|watch| watch.clock.as_ref())
    }

    pub fn drain(&mut self) -> Drained {
        let mut drained = std::mem::take(&mut self.backlog);
        let mut bytes = Vec::new();
        for ring in &self.rings {
            bytes.clear();
            let unbroken = ring.drain(&mut bytes);
            self.bytes_read += bytes.len() as u64;
            drained.changes.extend(records::parse(&bytes));
            if let Some(unbroken) = unbroken {
                let last = records::parse(&bytes[..unbroken]).last();
                let from = last.map_or(0, |(time, _)| time);
                drained.gaps.push((from, monotonic_ns()));
            }
        }
        drained
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rings.iter().map(Ring::as_fd)
    }
}

/// A ring of side-band records for each CPU.
pub fn open_rings(pace: Pace) -> Result<Vec<Ring>> {
    let online = kernel::online_cpus()?;
    let ring = |cpu| {
        let bytes = if online.contains(&cpu) { RING_BYTES } else { SPARE_RING_BYTES };
        Ring::new(cpu, bytes, pace.watermark(bytes))
    };
    (0..kernel::possible_cpus()?).map(ring).collect::<io::Result<_>>().map_err(explain)
}

fn explain(error: io::Error) -> anyhow::Error {
    let remedy = match error.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) => &format!("; {}", privileges::perf_remedy()),
        None if error.kind() == io::ErrorKind::QuotaExceeded => {
            &format!("; {}", privileges::locked_memory_remedy())
        }
        Some(libc::ENOSYS | libc::ENOENT) => "; boot a kernel built with CONFIG_PERF_EVENTS",
        _ => "",
    };
    anyhow::anyhow!("perf_event_open failed: {error}{remedy}")
}

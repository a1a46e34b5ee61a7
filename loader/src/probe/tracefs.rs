//! Defines our own probe events in tracefs.
//!
//! perf can create an anonymous uprobe, but such an event can't be inherited: the target's `fork`
//! would fail. An event that is defined in tracefs can. If we are killed, the definition stays
//! behind, though it does nothing. So its name identifies our process, and a later run removes it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use ehbpf_fs::descriptor_path;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use super::{Point, ProbeKind, ProbeSite};
use crate::host::kernel::privileges;
use crate::host::sys::FileSystem;
use crate::process::procfs;

const USUAL_PLACE: &str = "/sys/kernel/tracing";
const GROUP_PREFIX: &str = "ehbpf_";
/// How often to try to remove a busy event. A child holds our events open for a moment between
/// `fork` and `exec`.
const REMOVAL_TRIES: u32 = 20;

/// A file that lists the probes of one kind.
#[derive(Clone, Copy)]
pub struct List {
    file: &'static str,
    lack: &'static str,
}

pub const UPROBES: List = List {
    file: "uprobe_events",
    lack: "this kernel has no uprobes (CONFIG_UPROBE_EVENTS); boot one that has",
};
pub const KPROBES: List = List {
    file: "kprobe_events",
    lack: "this kernel has no kprobes (CONFIG_KPROBE_EVENTS); a tracepoint may serve, or boot one that has",
};

pub struct Tracefs(OwnedFd);

/// The definition of an event, which is removed on drop. Its perf events must be closed first.
pub struct Definition {
    list: File,
    /// The event's name, as `GROUP/EVENT`.
    name: String,
}

impl Tracefs {
    /// Opens tracefs. If it isn't mounted, or is read-only, this makes a private mount.
    pub fn open() -> Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let usual = rustix::fs::open(USUAL_PLACE, flags, Mode::empty()).ok();
        let usual = usual.filter(|directory| FileSystem::Trace.holds(directory));
        let is_writable = |directory: &OwnedFd| {
            let system = rustix::fs::fstatvfs(directory);
            system
                .is_ok_and(|system| !system.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY))
        };
        let directory = usual
            .filter(is_writable)
            .map_or_else(|| crate::host::kernel::mount::detached("tracefs"), Ok);
        directory.map(Self).map_err(|error| {
            let remedy = privileges::remedy(CapabilitySet::SYS_ADMIN);
            anyhow!("can't mount tracefs for the probes: {error}; mount it at {USUAL_PLACE}, or {remedy}")
        })
    }

    fn file(&self, path: &str, flags: OFlags) -> rustix::io::Result<File> {
        rustix::fs::openat(&self.0, path, flags | OFlags::CLOEXEC, Mode::empty()).map(File::from)
    }

    pub fn read(&self, path: &str) -> Result<String> {
        let mut bytes = Vec::new();
        let file = self.file(path, OFlags::RDONLY).map_err(io::Error::from);
        file.and_then(|mut file| file.read_to_end(&mut bytes))
            .map_err(|error| refusal("read", path, &error, CapabilitySet::DAC_READ_SEARCH))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Returns the id of the event `GROUP/EVENT`.
    pub fn id(&self, event: &str) -> Result<u64> {
        Ok(self.read(&format!("events/{event}/id"))?.trim().parse()?)
    }

    /// Opens a list of probes for appending. Truncating it would remove everybody's probes.
    pub fn require(&self, list: List) -> Result<File> {
        match self.file(list.file, OFlags::WRONLY | OFlags::APPEND) {
            Err(Errno::NOENT) => bail!(list.lack),
            file => file.map_err(|error| {
                refusal("write", list.file, &error.into(), CapabilitySet::DAC_OVERRIDE)
            }),
        }
    }

    /// Defines the point's event. Returns its id, and its definition unless it is a tracepoint,
    /// which exists already.
    pub fn define(&self, point: &Point) -> Result<(u64, Option<Definition>)> {
        static EVENTS: AtomicU64 = AtomicU64::new(0);
        static TIDIED: Once = Once::new();
        TIDIED.call_once(|| self.remove_leftovers());
        if let [ProbeSite::Tracepoint(id)] = point.sites[..] {
            return Ok((id, None));
        }
        let group = group_of(std::process::id()).context("can't find ourselves in /proc")?;
        let mut event = Definition {
            list: self.require(if point.kind == ProbeKind::Kprobe { KPROBES } else { UPROBES })?,
            name: format!("{group}/p{}", EVENTS.fetch_add(1, Ordering::Relaxed)),
        };
        let mut refusals = Vec::new();
        for site in &point.sites {
            let (place, title) = match site {
                ProbeSite::Instruction { file, offset, semaphore } => {
                    let semaphore = semaphore.map(|at| format!("({at:#x})")).unwrap_or_default();
                    let path = descriptor_path(&file.file);
                    let title = format!("{}+{offset:#x}", file.path.display());
                    (format!("{}:{offset:#x}{semaphore}", path.display()), title)
                }
                ProbeSite::KernelFunction(name) => (name.clone(), name.clone()),
                ProbeSite::Tracepoint(_) => bail!("a tracepoint is an event by itself"),
            };
            match event.list.write_all(format!("p:{} {place}\n", event.name).as_bytes()) {
                // A duplicate is no error: two containers' files can be the same file of their
                // image.
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                    refusals.push((title, error));
                }
                _ => {}
            }
        }
        // Some kprobes of a glob may be refused, since we can't tell beforehand which functions are
        // off limits.
        let is_tolerable = point.kind == ProbeKind::Kprobe && refusals.len() < point.sites.len();
        if let Some((title, error)) = refusals.into_iter().next().filter(|_| !is_tolerable) {
            bail!("the kernel refuses a probe at {title}: {error}");
        }
        Ok((self.id(&event.name)?, Some(event)))
    }

    /// Removes the events that exited ehbpf processes of our own PID namespace have left behind.
    fn remove_leftovers(&self) {
        for list in [UPROBES, KPROBES] {
            let (Ok(text), Ok(mut file)) = (self.read(list.file), self.require(list)) else {
                continue;
            };
            let names = text.lines().filter_map(|line| line.split([':', ' ']).nth(1));
            for name in BTreeSet::from_iter(names).into_iter().filter(|name| is_leftover(name)) {
                let _ = remove(&mut file, name);
            }
        }
    }
}

fn refusal(verb: &str, path: &str, error: &io::Error, needed: CapabilitySet) -> anyhow::Error {
    let remedy = match error.raw_os_error() {
        Some(libc::EACCES) => &format!("; {}", privileges::remedy(needed)),
        Some(libc::EPERM) => "; if the kernel is in lockdown, boot with `lockdown=integrity`",
        _ => "",
    };
    anyhow!("can't {verb} {path} in tracefs: {error}{remedy}")
}

fn is_leftover(name: &str) -> bool {
    let Some((group, _)) = name.split_once('/') else { return false };
    let owner = group.strip_prefix(&namespace_prefix());
    let pid = owner.and_then(|owner| owner.split_once('_')?.0.parse().ok());
    pid.is_some_and(|pid| group_of(pid).as_deref() != Some(group))
}

fn namespace_prefix() -> String {
    let namespace = std::fs::metadata("/proc/self/ns/pid").map_or(0, |file| file.ino());
    format!("{GROUP_PREFIX}{namespace}_")
}

/// Returns a process's event group, `ehbpf_NAMESPACE_PID_START`, or `None` if there is no such
/// process.
fn group_of(pid: u32) -> Option<String> {
    Some(format!("{}{pid}_{}", namespace_prefix(), procfs::start_time(pid)?))
}

fn remove(list: &mut File, name: &str) -> io::Result<()> {
    list.write_all(format!("-:{name}\n").as_bytes())
}

impl Drop for Definition {
    fn drop(&mut self) {
        for _ in 0..REMOVAL_TRIES {
            match remove(&mut self.list, &self.name) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                _ => break,
            }
        }
    }
}

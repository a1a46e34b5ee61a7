//! Attaches the caller's programs to USDT probes.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};

use super::names::default_options;
use super::{Error, Unwinder};
use crate::host::sys::trace_event::TaskScope;
use crate::probe::{Arguments, Armed, Point, Probe, TargetFiles, resolve, watch_processes};
use crate::process::target::Target;

/// A USDT probe, and the program to run at each of its call sites.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct UsdtProbe<'a> {
    /// The provider's name. Like `name`, it may be a glob.
    pub provider: &'a str,
    /// The probe's name, as `ehbpf probes` lists it.
    pub name: &'a str,
    /// A loaded uprobe program.
    pub program: BorrowedFd<'a>,
    /// The value that `ehbpf_usdt_cookie` returns to the program.
    pub cookie: u32,
}

impl<'a> UsdtProbe<'a> {
    /// Returns a probe with these fields.
    pub fn new(provider: &'a str, name: &'a str, program: BorrowedFd<'a>, cookie: u32) -> Self {
        Self { provider, name, program, cookie }
    }
}

/// A set of attached probes. Dropping it detaches the programs, lowers the probes' semaphores and
/// frees their argument specs.
#[must_use = "dropping it detaches the programs"]
pub struct AttachedProbes {
    all: Arc<Attachments>,
    key: u64,
}

impl Drop for AttachedProbes {
    fn drop(&mut self) {
        let points = self.all.lock().by_key.remove(&self.key);
        // The points are dropped outside the lock: the kernel is slow to remove each, and the
        // unwinder's thread must not wait for that.
        drop(points);
    }
}

/// Every probe that is attached. The unwinder's thread tells each probe about the target's new
/// processes.
#[derive(Default)]
pub(super) struct Attachments(Mutex<Points>);

#[derive(Default)]
struct Points {
    by_key: BTreeMap<u64, Vec<Armed>>,
    last_key: u64,
}

impl Attachments {
    fn lock(&self) -> MutexGuard<'_, Points> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// See [`Armed::follow`].
    pub(super) fn follow(&self, pid: u32) {
        self.lock().by_key.values_mut().flatten().for_each(|point| point.follow(pid));
    }
}

impl Unwinder {
    /// Attaches to every call site of each probe in `binary`. If it fails, nothing stays attached.
    ///
    /// `binary` is a path in the target's root, or a library's short name. A call site whose
    /// arguments can't be understood is attached without them, with a
    /// [warning](Self::take_warnings).
    ///
    /// The programs may also run for processes outside the target that map the same file.
    pub fn attach_usdt(
        &self,
        binary: impl AsRef<Path>,
        probes: &[UsdtProbe<'_>],
    ) -> Result<AttachedProbes, Error> {
        let armed = self.arm(binary.as_ref(), probes).map_err(Error)?;
        let mut points = self.attachments.lock();
        points.last_key += 1;
        let key = points.last_key;
        points.by_key.insert(key, armed);
        Ok(AttachedProbes { all: self.attachments.clone(), key })
    }

    fn arm(&self, binary: &Path, probes: &[UsdtProbe<'_>]) -> Result<Vec<Armed>> {
        let wanted: Vec<_> = (probes.iter())
            .map(|probe| Probe::Usdt {
                path: binary.to_owned(),
                provider: probe.provider.to_owned(),
                name: probe.name.to_owned(),
            })
            .collect();
        let target = self.target.find()?;
        let resolved =
            resolve(&wanted, &TargetFiles::of_target(&target, default_options()), &Arguments::All)?;
        self.warnings.extend(resolved.warnings);
        let arm = |point: &Point| {
            let probe = &probes[point.probe];
            let mut armed = Armed::new(point, &self.specs, probe.program, probe.cookie)?;
            watch(&mut armed, &target)
                .with_context(|| format!("can't attach to {}", wanted[point.probe]))?;
            Ok(armed)
        };
        resolved.points.iter().map(arm).collect()
    }
}

fn watch(armed: &mut Armed, target: &Target) -> Result<()> {
    match target {
        Target::Processes(roots, _) => watch_processes(std::slice::from_mut(armed), roots),
        _ => Ok(armed.watch(TaskScope::Machine)?),
    }
}

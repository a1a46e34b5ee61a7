//! What is to be profiled.

mod command;

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ehbpf_fs::Root;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

pub use command::{StartError, TargetCommand, find_program, shell_status};

use super::procfs;
use crate::host::kernel::privileges;
use crate::host::sys::wait;

pub enum Target {
    Command(TargetCommand),
    /// The pids, and a pidfd for each process.
    Processes(Vec<u32>, Vec<OwnedFd>),
    Executable(PathBuf, File),
    /// The cgroup's directory.
    Cgroup(PathBuf),
    Machine,
}

impl Target {
    /// Returns a target of these running processes. A thread's id stands for its process.
    pub fn processes(ids: &[u32]) -> Result<Self> {
        let mut processes = std::collections::BTreeMap::new();
        for &id in ids {
            let pid = procfs::status(id, "Tgid").first().and_then(|&pid| Pid::from_raw(pid as i32));
            let Some((pid, Ok(process))) =
                pid.map(|pid| (pid, pidfd_open(pid, PidfdFlags::empty())))
            else {
                bail!(
                    "there is no process {id}; find its pid with `pgrep` or `ps`, in the PID namespace that ehbpf runs in"
                );
            };
            ensure!(
                !wait([std::os::fd::AsFd::as_fd(&process)], Duration::ZERO),
                "process {id} has exited; give the pid of one that runs"
            );
            let denied = |error: std::io::Error| error.kind() == ErrorKind::PermissionDenied;
            ensure!(
                !File::open(format!("/proc/{id}/maps")).is_err_and(denied),
                "permission denied: can't read the mappings of process {id}; {}",
                privileges::remedy(privileges::OTHER_USERS)
            );
            processes.insert(pid.as_raw_pid() as u32, process);
        }
        let (pids, processes) = processes.into_iter().unzip();
        Ok(Self::Processes(pids, processes))
    }

    pub fn executable(path: &Path) -> Result<Self> {
        let path = find_program(path.as_os_str())
            .filter(|_| !path.exists())
            .unwrap_or_else(|| path.to_owned());
        let file = Root::host()
            .open_file(&path)
            .with_context(|| format!("can't open --exe {}", path.display()))?;
        ensure!(
            ehbpf_elf::has_magic(&file),
            "--exe {} is not an ELF program; for a script, name its interpreter",
            path.display()
        );
        Ok(Self::Executable(path, file))
    }

    /// Redirects a command's standard output to standard error, because our results go to standard
    /// output.
    pub fn withhold_stdout(&mut self) {
        if let Self::Command(command) = self {
            command.takes_stdout = true;
        }
    }

    /// Returns whether any process may turn out to belong to the target, whatever its parent.
    pub fn is_system_wide(&self) -> bool {
        !matches!(self, Self::Command(_) | Self::Processes(..))
    }

    /// Returns the running processes of a system-wide target.
    pub fn present_pids(&self) -> Vec<u32> {
        match self {
            Self::Cgroup(directory) => crate::host::kernel::cgroup::pids(directory),
            _ => self.among(procfs::pids()),
        }
    }

    /// Returns those of `pids` that belong to the target. The pids come from the target's own
    /// events.
    pub fn among(&self, mut pids: Vec<u32>) -> Vec<u32> {
        match self {
            Self::Executable(_, file) => {
                let identity = |metadata: std::io::Result<std::fs::Metadata>| {
                    metadata.ok().map(|file| (file.dev(), file.ino()))
                };
                let wanted = identity(file.metadata());
                pids.retain(|pid| {
                    identity(std::fs::metadata(format!("/proc/{pid}/exe"))) == wanted
                });
            }
            Self::Cgroup(_) if !pids.is_empty() => {
                let present = foldhash::HashSet::from_iter(self.present_pids());
                pids.retain(|pid| present.contains(pid));
            }
            _ => {}
        }
        pids
    }

    pub fn title(&self) -> String {
        match self {
            Self::Command(command) => command.title(),
            Self::Processes(pids, _) => {
                let named = |&pid| {
                    format!(
                        "{} ({pid})",
                        String::from_utf8_lossy(&procfs::name(pid).unwrap_or_default())
                    )
                };
                pids.iter().map(named).collect::<Vec<_>>().join(", ")
            }
            Self::Executable(path, _) | Self::Cgroup(path) => path.to_string_lossy().into_owned(),
            Self::Machine => rustix::system::uname().nodename().to_string_lossy().into_owned(),
        }
    }
}

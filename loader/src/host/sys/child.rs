//! Sets up the profiled command's process, between `fork` and `exec`.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Resource, Rlimit, geteuid, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::checked;

/// Makes the command start with this `RLIMIT_NOFILE`, rather than with our raised one.
pub fn limit_descriptors(command: &mut Command, limit: Rlimit) {
    let restore = move || Ok(setrlimit(Resource::Nofile, limit)?);
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(restore) };
}

/// Drops these capabilities from the command, unless it runs as root. The kernel then removes them
/// from the ambient set too.
pub fn withhold(command: &mut Command, ours: CapabilitySet) {
    let give_up = move || -> io::Result<()> {
        if geteuid().is_root() {
            return Ok(());
        }
        let mut sets = capabilities(None)?;
        for set in [&mut sets.effective, &mut sets.permitted, &mut sets.inheritable] {
            set.remove(ours);
        }
        Ok(set_capabilities(None, sets)?)
    };
    // SAFETY: the closure only makes system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(give_up) };
}

/// Makes the command run as another user. Unlike `Command::uid`, this keeps that user's
/// supplementary groups.
pub fn run_as(command: &mut Command, uid: u32, gid: u32, groups: Vec<u32>) {
    let switch = move || -> io::Result<()> {
        // SAFETY: the pointer and the length are those of `groups`.
        checked(unsafe { libc::setgroups(groups.len(), groups.as_ptr()) }.into())?;
        // SAFETY: takes no address.
        checked(unsafe { libc::setgid(gid) }.into())?;
        // SAFETY: takes no address.
        checked(unsafe { libc::setuid(uid) }.into()).map(drop)
    };
    // SAFETY: the closure only makes system calls that are safe after `fork`.
    unsafe { command.pre_exec(switch) };
}

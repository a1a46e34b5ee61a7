//! The raw system calls. All of the loader's `unsafe` is here. Whatever they attach is detached
//! when its value is dropped.
#![allow(unsafe_code)]

pub mod bpf;
pub mod btrfs;
pub mod child;
pub mod clock;
pub mod cpu;
pub mod descriptors;
mod file_system;
pub mod heap;
pub mod mapping_record;
pub mod memory;
pub mod perf;
pub mod ptrace;
pub mod signals;
pub mod terminal;
pub mod trace_event;

use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub use clock::monotonic_ns;
pub use file_system::FileSystem;

/// The nice value of a thread that reads ring buffers and does little else.
pub const READER_NICE: i32 = -15;

/// Sleeps until a descriptor is readable or `timeout` has passed. Returns whether one is readable.
pub fn wait<'a>(descriptors: impl IntoIterator<Item = BorrowedFd<'a>>, timeout: Duration) -> bool {
    let mut watched: Vec<_> =
        descriptors.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    poll(&mut watched, Timespec::try_from(timeout).ok().as_ref()).is_ok_and(|ready| ready > 0)
}

/// Sets the calling thread's nice value, if that is permitted. The threads that it starts don't
/// inherit a negative value.
pub fn set_nice(nice: i32) {
    let parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: `parameters` outlives the call.
    let policy = unsafe {
        libc::sched_setscheduler(0, libc::SCHED_OTHER | libc::SCHED_RESET_ON_FORK, &parameters)
    };
    if policy == 0 {
        let _ = rustix::process::setpriority_process(None, nice);
    }
}

/// Gives the calling thread the nice value [`READER_NICE`], unless the user has chosen one. Returns
/// whether it tried to.
pub fn raise_priority() -> bool {
    let is_default = rustix::process::getpriority_process(None) == Ok(0);
    if is_default {
        set_nice(READER_NICE);
    }
    is_default
}

fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// # Safety
/// `descriptor` was just returned by a system call, and nothing else owns it.
unsafe fn adopt(descriptor: libc::c_long) -> OwnedFd {
    // SAFETY: the caller guarantees that nothing else owns the descriptor.
    unsafe { OwnedFd::from_raw_fd(descriptor as i32) }
}

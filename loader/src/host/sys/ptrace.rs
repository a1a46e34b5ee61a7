//! Stops a thread of another process, in a way that can't outlast us.

use std::io;

use super::checked;

/// Has thread `tid` stop before it next runs its own code, until the calling thread exits or is
/// killed. It gets no signal, and its parent is not told.
pub fn stop_until_thread_exit(tid: u32) -> io::Result<()> {
    [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT].into_iter().try_for_each(|request| {
        // SAFETY: neither request takes an address.
        checked(unsafe { libc::ptrace(request, tid as libc::pid_t, 0usize, 0usize) }).map(drop)
    })
}

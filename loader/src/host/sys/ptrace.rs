//! Stops a thread of another process with ptrace, so that it resumes even if we are killed.

use std::io;

use super::checked;

/// Stops thread `tid` before it next runs user code, until the calling thread exits or is killed.
/// The stopped thread gets no signal, and its parent is not notified.
pub fn stop_until_thread_exit(tid: u32) -> io::Result<()> {
    [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT].into_iter().try_for_each(|request| {
        // SAFETY: neither request takes an address.
        checked(unsafe { libc::ptrace(request, tid as libc::pid_t, 0usize, 0usize) }).map(drop)
    })
}

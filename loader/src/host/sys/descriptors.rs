//! Gives a thread its own table of file descriptors.

use std::io;

use super::checked;

/// Gives the calling thread a table of its own, with only the standard streams in it. The thread
/// must use no other descriptor that it did not open itself.
pub fn leave_shared_table() -> io::Result<()> {
    // Signals are blocked, since a handler would write to its pipe by a descriptor number that
    // means something else in this table.
    // SAFETY: the set is made of integers, and outlives the calls.
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
    }
    // SAFETY: it closes only the thread's new copies, which nothing owns.
    let result =
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
    checked(result).map(drop)
}

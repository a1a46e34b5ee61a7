//! The file system in which maps are pinned.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use super::{adopt, checked};

const MAGIC: u32 = 0xcafe_4a11;
const CLOSE_ON_EXEC: libc::c_long = 1;
const CREATE: libc::c_long = 6;

/// Whether the file is on one.
pub fn holds(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|system| system.f_type as u32 == MAGIC)
}

/// The root of one that is mounted nowhere. It vanishes, with all that is pinned in it, when
/// the descriptor is closed.
pub fn detached() -> io::Result<OwnedFd> {
    const NONE: libc::c_long = 0;
    // SAFETY: the name is a C string, and the call makes the descriptor.
    let context =
        unsafe { adopt(checked(libc::syscall(libc::SYS_fsopen, c"bpf".as_ptr(), CLOSE_ON_EXEC))?) };
    let context = libc::c_long::from(context.as_raw_fd());
    // SAFETY: this command takes no address.
    checked(unsafe { libc::syscall(libc::SYS_fsconfig, context, CREATE, NONE, NONE, NONE) })?;
    // SAFETY: the call takes no address, and makes the descriptor.
    Ok(unsafe { adopt(checked(libc::syscall(libc::SYS_fsmount, context, CLOSE_ON_EXEC, NONE))?) })
}

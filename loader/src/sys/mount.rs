//! Mounts that are in no mount namespace.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use super::{adopt, checked};

const CLOEXEC: libc::c_uint = 1;
const FSCONFIG_CMD_CREATE: libc::c_uint = 6;

/// The root of a new mount of a file system that needs no device. It lasts while it is open.
pub fn detached(file_system: &CStr) -> io::Result<OwnedFd> {
    // SAFETY: the name outlives the first call, the others take no address, and the two that are
    // adopted return new descriptors.
    unsafe {
        let context =
            adopt(checked(libc::syscall(libc::SYS_fsopen, file_system.as_ptr(), CLOEXEC))?);
        let (context, none) = (context.as_raw_fd(), std::ptr::null::<u8>());
        checked(libc::syscall(libc::SYS_fsconfig, context, FSCONFIG_CMD_CREATE, none, none, 0))?;
        Ok(adopt(checked(libc::syscall(libc::SYS_fsmount, context, CLOEXEC, 0))?))
    }
}

//! Converts and checks the strings, descriptors and result pointers that a C caller passes.

use std::ffi::{c_char, c_int, CStr, OsStr};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::io::Errno;

use crate::status::{CallError, Status};

pub(crate) unsafe fn to_path(text: *const c_char) -> Result<PathBuf, CallError> {
    if text.is_null() {
        return Err(CallError::invalid("a path is null"));
    }
    // SAFETY: the caller guarantees that `text` ends with a NUL.
    Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes()).into())
}

pub(crate) unsafe fn store<T>(out: *mut T, value: T) -> Result<(), CallError> {
    if out.is_null() {
        return Err(CallError::invalid("a pointer for a result is null"));
    }
    // SAFETY: the caller guarantees that `out` can be written.
    unsafe { out.write(value) };
    Ok(())
}

/// Returns a copy of the caller's descriptor, which we can close without affecting theirs.
pub(crate) fn duplicate(fd: c_int) -> Result<OwnedFd, CallError> {
    // SAFETY: the descriptor is only passed to `fcntl`, which refuses one that isn't open.
    let borrowed = (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) });
    match borrowed.map(|fd| fd.try_clone_to_owned()) {
        Some(Ok(owned)) => Ok(owned),
        Some(Err(error)) if Errno::from_io_error(&error) != Some(Errno::BADF) => {
            Err(CallError(Status::Io, format!("descriptor {fd} can't be duplicated: {error}")))
        }
        _ => Err(CallError::invalid(&format!("descriptor {fd} is not open"))),
    }
}

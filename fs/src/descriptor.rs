//! Queries about an open file descriptor.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

use rustix::fs::FileType;
use rustix::io::Errno;

/// Returns a path in `/proc` that leads to an open file, even if it has been renamed or deleted.
pub fn descriptor_path(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// Returns the size of a regular file, and an error for any other kind of file.
pub fn regular_file_size(file: impl AsFd) -> io::Result<u64> {
    let status = rustix::fs::fstat(file)?;
    match FileType::from_raw_mode(status.st_mode) {
        FileType::RegularFile => Ok(status.st_size as u64),
        FileType::Directory => Err(Errno::ISDIR.into()),
        FileType::Symlink => Err(io::Error::other("a symbolic link, which is not followed")),
        _ => Err(io::Error::other("not a regular file")),
    }
}

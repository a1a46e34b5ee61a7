//! The kernel's identity for a file.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

/// A file's device and inode number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

impl FileId {
    pub fn of(metadata: &Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }

    /// Returns the id with these numbers, or `None` for inode 0, which the kernel gives for
    /// anonymous memory.
    pub fn new(major: u32, minor: u32, inode: u64) -> Option<Self> {
        (inode != 0).then(|| Self { device: rustix::fs::makedev(major, minor), inode })
    }
}

//! Proves from its `stat` data alone that a file has not changed.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::StatVfsMountFlags;
use zerocopy::{Immutable, IntoBytes};

use crate::host::sys::FileSystem;

/// The coarsest resolution of any file system's timestamps. A second write within one tick leaves a
/// file's times unchanged.
pub const COARSEST_TICK: Duration = Duration::from_secs(2);

/// A file's identity, size and ctime. Every write updates the ctime, and no user can set that back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub struct StatFingerprint {
    device: u64,
    inode: u64,
    size: u64,
    changed: [i64; 2],
}

impl StatFingerprint {
    /// Returns the file's fingerprint, or `None` if a later write might not change it. `metadata`
    /// must have just been read, and the contents must be read afterwards.
    pub fn of(file: &File, metadata: &Metadata) -> Option<Self> {
        let fingerprint = Self::unchecked(metadata);
        let settled = UNIX_EPOCH.elapsed().ok()?.checked_sub(COARSEST_TICK)?;
        let is_settled =
            fingerprint.changed < [settled.as_secs() as i64, settled.subsec_nanos().into()];
        let filesystem = rustix::fs::fstatfs(file).ok()?;
        // An image that is built reproducibly gives its files a fixed time, in whole seconds, and
        // the next image may be mounted from the same device.
        let is_read_only = filesystem.f_flags as u64 & StatVfsMountFlags::RDONLY.bits() != 0;
        let may_be_fixed = is_read_only && fingerprint.changed[1] == 0;
        // FUSE's server may give any metadata that it likes.
        (is_settled && !may_be_fixed && !FileSystem::Fuse.is(&filesystem)).then_some(fingerprint)
    }

    pub fn matches(self, metadata: &Metadata) -> bool {
        self == Self::unchecked(metadata)
    }

    fn unchecked(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.size(),
            changed: [metadata.ctime(), metadata.ctime_nsec()],
        }
    }
}

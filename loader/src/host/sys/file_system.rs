//! The kinds of file system that need special treatment.

use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{StatFs, fstatfs, statfs};

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum FileSystem {
    Bpf = libc::BPF_FS_MAGIC as u32,
    Btrfs = libc::BTRFS_SUPER_MAGIC as u32,
    Cgroup2 = libc::CGROUP2_SUPER_MAGIC as u32,
    Fuse = libc::FUSE_SUPER_MAGIC as u32,
    Overlay = libc::OVERLAYFS_SUPER_MAGIC as u32,
    Sys = libc::SYSFS_MAGIC as u32,
    Trace = libc::TRACEFS_MAGIC as u32,
}

impl FileSystem {
    pub fn is(self, found: &StatFs) -> bool {
        found.f_type as u32 == self as u32
    }

    pub fn holds(self, file: impl AsFd) -> bool {
        fstatfs(file).is_ok_and(|found| self.is(&found))
    }

    pub fn holds_path(self, path: impl AsRef<Path>) -> bool {
        statfs(path.as_ref()).is_ok_and(|found| self.is(&found))
    }
}

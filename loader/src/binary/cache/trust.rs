//! Opens only files that no other user could have written, since artifacts carry BPF that root will
//! load.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ehbpf_fs::descriptor_path;
use ehbpf_fs::path_resolution::{self, PathStep};
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;

/// The uids whose files are trusted, besides root.
#[derive(Clone, Debug)]
pub struct Trusted(pub Vec<u32>);

/// What to do about a directory that isn't there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Missing {
    Create,
    Fail,
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("'{}' belongs to another user (uid {})", .0.display(), .1)]
    Owner(PathBuf, u32),
    #[error("other users can write to '{}'; fix that with `chmod go-w`", .0.display())]
    Writable(PathBuf),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self::Io(errno.into())
    }
}

impl Trusted {
    /// Opens a trusted directory. Each directory and symbolic link on its path is checked too.
    pub fn open_directory(&self, path: &Path, missing: Missing) -> Result<File, Refusal> {
        let (directory, reached) =
            path_resolution::walk(&std::path::absolute(path)?, |step| match step {
                PathStep::Missing(_, _) if missing == Missing::Fail => Ok(()),
                PathStep::Missing(parent, name) => {
                    Ok(path_resolution::make_directory(parent, name, 0o700)?)
                }
                PathStep::Link(link, path, _) => self.check_owner(&link.metadata()?, path),
                PathStep::EndOfLink(_) => Ok(()),
                PathStep::Directory(found, path) => {
                    let metadata = found.metadata()?;
                    self.check_owner(&metadata, path)?;
                    // In a sticky directory, other users can't replace the next component, whose
                    // owner we check.
                    let is_sticky = Mode::from_raw_mode(metadata.mode()).contains(Mode::SVTX);
                    if is_sticky { Ok(()) } else { check_mode(found, &metadata, path) }
                }
            })?;
        check_mode(&directory, &directory.metadata()?, &reached)?;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(openat(&directory, ".", flags, Mode::empty())?.into())
    }

    /// Opens a trusted regular file, without following a symbolic link. `path` is only for error
    /// messages.
    pub fn open_file(&self, directory: &File, name: &OsStr, path: &Path) -> Result<File, Refusal> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = match openat(directory, name, flags, Mode::empty()) {
            Err(Errno::LOOP) => return Err(io::Error::other("it is a symbolic link").into()),
            opened => File::from(opened?),
        };
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file").into());
        }
        self.check_owner(&metadata, path)?;
        check_mode(&file, &metadata, path)?;
        Ok(file)
    }

    fn check_owner(&self, metadata: &Metadata, path: &Path) -> Result<(), Refusal> {
        match metadata.uid() {
            uid if uid == 0 || self.0.contains(&uid) => Ok(()),
            uid => Err(Refusal::Owner(path.into(), uid)),
        }
    }
}

fn check_mode(file: &File, metadata: &Metadata, path: &Path) -> Result<(), Refusal> {
    let mode = Mode::from_raw_mode(metadata.mode());
    if mode.contains(Mode::WOTH) || (mode.contains(Mode::WGRP) && !group_is_owner(file, metadata)) {
        return Err(Refusal::Writable(path.into()));
    }
    Ok(())
}

/// Returns whether the file's group contains only its owner. Ubuntu and Fedora give each user such
/// a group, and make new files group-writable.
fn group_is_owner(file: &File, metadata: &Metadata) -> bool {
    // With an access control list, the group's permission bits apply to everybody on the list.
    let link = descriptor_path(file);
    let list = rustix::fs::getxattr(link, "system.posix_acl_access", &mut [0u8; 0][..]);
    let table = |path| fs::read_to_string(path).unwrap_or_default();
    matches!(list, Err(Errno::NODATA | Errno::NOTSUP))
        && is_private_group(
            metadata.uid(),
            metadata.gid(),
            &table("/etc/passwd"),
            &table("/etc/group"),
        )
}

fn is_private_group(uid: u32, gid: u32, passwd: &str, group: &str) -> bool {
    let with = |table, field: usize| {
        let records = str::lines(table).map(|line| line.split(':').collect::<Vec<_>>());
        let records =
            records.filter(|fields| fields.len() >= 4 && fields[field].parse() == Ok(gid));
        records.collect::<Vec<_>>()
    };
    match (&with(passwd, 3)[..], &with(group, 2)[..]) {
        ([user], [group]) => {
            let alone = ["", user[0]].contains(&group[3]);
            uid != 0 && user[2].parse() == Ok(uid) && user[0] == group[0] && alone
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_private_group_has_one_member_and_their_name() {
        let passwd = "root:x:0:0::/:\nann:x:7:7::/:\nbo:x:8:8::/:\ncy:x:9:9::/:\ndi:x:10:9::/:\ned:x:11:100::/:";
        let group = "root:x:0:\nann:x:7:\nbo:x:8:ann\ncy:x:9:\nusers:x:100:";
        let private = |uid, gid| super::is_private_group(uid, gid, passwd, group);
        assert!(private(7, 7));
        for (uid, gid) in [(0, 0), (8, 7), (8, 8), (9, 9), (11, 100), (12, 12)] {
            assert!(!private(uid, gid), "{uid}:{gid}");
        }
    }
}

//! A file that gets its name only once it is whole.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};

use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Mode, OFlags, fstat, linkat, openat, renameat, unlinkat,
};
use rustix::io::Errno;

use crate::root::descriptor_path;

const PREFIX: &str = ".ehbpf-draft-";

/// A file that is being written. It has no name, so it vanishes even if we are killed. Where it must
/// have one, it is locked, and the next process that makes a draft in that directory removes the drafts
/// that are no longer locked.
pub struct Draft {
    directory: OwnedFd,
    file: File,
    name: Option<String>,
}

impl Draft {
    /// An empty draft in an open directory.
    pub fn new(directory: OwnedFd, mode: Mode) -> io::Result<Self> {
        // It is only tidiness, and we may not be allowed to list the directory.
        let _ = remove_abandoned(&directory);
        let flags = OFlags::RDWR | OFlags::CLOEXEC;
        if let Ok(file) = openat(&directory, ".", flags | OFlags::TMPFILE, mode).map(File::from)
            && descriptor_path(&file).exists()
        {
            // Some file systems have no locks. On those, no draft is taken for abandoned.
            let _ = file.try_lock();
            return Ok(Self { directory, file, name: None });
        }
        loop {
            let name = hidden_name();
            let flags = flags | OFlags::CREATE | OFlags::EXCL;
            let file = File::from(openat(&directory, &name, flags, mode)?);
            // Until it is locked, another process may take it for abandoned.
            let is_taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
            if !is_taken && fstat(&file)?.st_nlink > 0 {
                return Ok(Self { directory, file, name: Some(name) });
            }
        }
    }

    /// Open for reading and writing.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// The one that it is in.
    pub fn directory(&self) -> &OwnedFd {
        &self.directory
    }

    /// Has the file that [`Self::publish`] will replace live on as `backup`, in the working directory.
    pub fn keep_old(&self, name: &OsStr, backup: &OsStr) -> io::Result<()> {
        let hidden = hidden_name();
        if linkat(&self.directory, name, CWD, &hidden, AtFlags::empty()).is_err() {
            // Without a second link, nothing has the name for a moment.
            return Ok(renameat(&self.directory, name, CWD, backup)?);
        }
        let renamed = renameat(CWD, &hidden, CWD, backup);
        // It is still there if the two were one file already.
        let _ = unlinkat(CWD, &hidden, AtFlags::empty());
        Ok(renamed?)
    }

    /// Gives it a name in its directory, in place of whatever had that.
    pub fn publish(&mut self, name: &OsStr) -> io::Result<()> {
        let hidden = match &self.name {
            Some(hidden) => hidden,
            None => {
                match self.link(name) {
                    Err(Errno::EXIST) => {}
                    done => return Ok(done?),
                }
                // A link can't replace a file, so a second name exists until the rename.
                let hidden = hidden_name();
                self.link(hidden.as_ref())?;
                self.name.insert(hidden)
            }
        };
        renameat(&self.directory, hidden, &self.directory, name)?;
        self.name = None;
        Ok(())
    }

    fn link(&self, name: &OsStr) -> Result<(), Errno> {
        linkat(CWD, descriptor_path(&self.file), &self.directory, name, AtFlags::SYMLINK_FOLLOW)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            let _ = unlinkat(&self.directory, name, AtFlags::empty());
        }
    }
}

fn hidden_name() -> String {
    format!("{PREFIX}{:016x}", RandomState::new().hash_one(()))
}

/// Looks only once at each directory, which may get thousands of files.
fn remove_abandoned(directory: &OwnedFd) -> io::Result<()> {
    static SEEN: Mutex<BTreeSet<(u64, u64)>> = Mutex::new(BTreeSet::new());
    let status = fstat(directory)?;
    if !SEEN.lock().unwrap_or_else(PoisonError::into_inner).insert((status.st_dev, status.st_ino)) {
        return Ok(());
    }
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    for entry in Dir::new(openat(directory, ".", flags, Mode::empty())?)? {
        let entry = entry?;
        if entry.file_name().to_bytes().starts_with(PREFIX.as_bytes())
            && matches!(entry.file_type(), FileType::RegularFile | FileType::Unknown)
            && let Ok(file) =
                openat(directory, entry.file_name(), flags | OFlags::RDWR, Mode::empty())
            && let file = File::from(file)
            && file.try_lock().is_ok()
        {
            let _ = unlinkat(directory, entry.file_name(), AtFlags::empty());
        }
    }
    Ok(())
}

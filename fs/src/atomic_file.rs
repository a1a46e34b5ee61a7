//! Writes a file so that it appears only when it is complete.
//!
//! The `tempfile` crate's `persist` is not used, because it works by path and not in a directory
//! that has been opened and checked, and because it leaves its file behind if the process is killed.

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

use crate::descriptor::descriptor_path;

const TEMPORARY_PREFIX: &str = ".ehbpf-draft-";

/// A file that is being written, and that takes its name only in [`Self::persist`].
///
/// Until then it has no name (`O_TMPFILE`), so it vanishes even if the process is killed. Where it
/// needs a temporary name, it is locked. The next process that creates an `AtomicFile` in the same
/// directory removes the temporary files that are no longer locked.
pub struct AtomicFile {
    directory: OwnedFd,
    file: File,
    /// The file's temporary name, if it has one.
    name: Option<String>,
}

impl AtomicFile {
    /// Creates an empty file in an open directory.
    pub fn new(directory: OwnedFd, mode: Mode) -> io::Result<Self> {
        // Cleaning up is optional, and fails if we may not list the directory.
        let _ = remove_abandoned(&directory);
        let flags = OFlags::RDWR | OFlags::CLOEXEC;
        if let Ok(file) = openat(&directory, ".", flags | OFlags::TMPFILE, mode).map(File::from)
            && descriptor_path(&file).exists()
        {
            // Some file systems have no locks. On those, no file is removed as abandoned.
            let _ = file.try_lock();
            return Ok(Self { directory, file, name: None });
        }
        loop {
            let name = temporary_name();
            let flags = flags | OFlags::CREATE | OFlags::EXCL;
            let file = File::from(openat(&directory, &name, flags, mode)?);
            // Until the file is locked, another process may remove it as abandoned.
            let is_taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
            if !is_taken && fstat(&file)?.st_nlink > 0 {
                return Ok(Self { directory, file, name: Some(name) });
            }
        }
    }

    /// Returns the file, which is open for reading and writing.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Returns the directory that the file is in.
    pub fn directory(&self) -> &OwnedFd {
        &self.directory
    }

    /// Keeps the existing file `name`, which [`Self::persist`] is about to replace, under the name
    /// `backup` in the working directory.
    pub fn back_up(&self, name: &OsStr, backup: &OsStr) -> io::Result<()> {
        let temporary = temporary_name();
        if linkat(&self.directory, name, CWD, &temporary, AtFlags::empty()).is_err() {
            // A hard link is not possible, so `name` will be missing until `persist` is called.
            return Ok(renameat(&self.directory, name, CWD, backup)?);
        }
        let renamed = renameat(CWD, &temporary, CWD, backup);
        // The rename leaves the temporary name in place if `backup` was the same file already.
        let _ = unlinkat(CWD, &temporary, AtFlags::empty());
        Ok(renamed?)
    }

    /// Gives the file a name in its directory, and atomically replaces any file of that name.
    pub fn persist(&mut self, name: &OsStr) -> io::Result<()> {
        let temporary = match &self.name {
            Some(temporary) => temporary,
            None => {
                match self.link(name) {
                    Err(Errno::EXIST) => {}
                    done => return Ok(done?),
                }
                // `linkat` can't replace a file, so link to a temporary name and rename that.
                let temporary = temporary_name();
                self.link(temporary.as_ref())?;
                self.name.insert(temporary)
            }
        };
        renameat(&self.directory, temporary, &self.directory, name)?;
        self.name = None;
        Ok(())
    }

    fn link(&self, name: &OsStr) -> Result<(), Errno> {
        linkat(CWD, descriptor_path(&self.file), &self.directory, name, AtFlags::SYMLINK_FOLLOW)
    }
}

impl Drop for AtomicFile {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            let _ = unlinkat(&self.directory, name, AtFlags::empty());
        }
    }
}

fn temporary_name() -> String {
    format!("{TEMPORARY_PREFIX}{:016x}", RandomState::new().hash_one(()))
}

/// Removes the temporary files that killed processes have left in `directory`. Each directory is
/// listed only once, because thousands of files may be written to it.
fn remove_abandoned(directory: &OwnedFd) -> io::Result<()> {
    static SEEN: Mutex<BTreeSet<(u64, u64)>> = Mutex::new(BTreeSet::new());
    let status = fstat(directory)?;
    if !SEEN.lock().unwrap_or_else(PoisonError::into_inner).insert((status.st_dev, status.st_ino)) {
        return Ok(());
    }
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    for entry in Dir::new(openat(directory, ".", flags, Mode::empty())?)? {
        let entry = entry?;
        if entry.file_name().to_bytes().starts_with(TEMPORARY_PREFIX.as_bytes())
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

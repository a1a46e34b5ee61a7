//! Opening files that belong to somebody else.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// A directory that paths are resolved in as if it were `/`, such as a container's root.
#[derive(Clone, Debug)]
pub struct Root(Option<Arc<OwnedFd>>);

impl Root {
    /// The calling process's own view: its root, and its working directory for relative paths.
    pub fn host() -> Self {
        Self(None)
    }

    /// Opens `directory`, such as `/proc/PID/root`. The root outlives that process.
    pub fn open(directory: impl AsRef<Path>) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(rustix::fs::open(directory.as_ref(), flags, Mode::empty())?.into())
    }

    /// Opens a regular file for reading. Neither `..` nor a symbolic link leads out of the root.
    /// A FIFO or a device is refused without being opened.
    pub fn open_file(&self, path: impl AsRef<Path>) -> io::Result<File> {
        let path = path.as_ref();
        let handle = self.open_with(path, OFlags::PATH)?;
        require_regular(&handle)?;
        // Reopening the handle leaves no moment in which the path can be swapped for a device.
        let link = format!("/proc/self/fd/{}", handle.as_raw_fd());
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = match Self::host().open_with(link.as_ref(), flags) {
            Err(Errno::NOENT) => self.open_with(path, flags)?,
            reopened => reopened?,
        };
        require_regular(&file)?;
        Ok(file.into())
    }

    /// The names in a directory.
    #[doc(hidden)]
    pub fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        let entries = rustix::fs::Dir::new(self.open_with(directory, OFlags::DIRECTORY)?)?;
        let name =
            |entry: rustix::fs::DirEntry| OsStr::from_bytes(entry.file_name().to_bytes()).into();
        Ok(entries.map_while(Result::ok).map(name).collect())
    }

    #[doc(hidden)]
    pub fn is_host(&self) -> bool {
        self.0.is_none()
    }

    /// `path`, or what it leads to if it is a symbolic link.
    #[doc(hidden)]
    pub fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let mut path = path.to_owned();
        for _ in 0..8 {
            let handle = self.open_with(&path, OFlags::PATH | OFlags::NOFOLLOW).ok()?;
            let Ok(target) = rustix::fs::readlinkat(handle, "", Vec::new()) else {
                return Some(path);
            };
            path.set_file_name(OsStr::from_bytes(target.as_bytes()));
        }
        None
    }

    fn open_with(&self, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
        let flags = flags | OFlags::CLOEXEC;
        let Some(directory) = &self.0 else {
            return rustix::fs::open(path, flags, Mode::empty());
        };
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        // The kernel asks for a retry when a rename or a mount races with `..`.
        for _ in 0..16 {
            match rustix::fs::openat2(directory, path, flags, Mode::empty(), resolve) {
                Err(Errno::AGAIN) => {}
                result => return result,
            }
        }
        Err(Errno::AGAIN)
    }
}

impl From<OwnedFd> for Root {
    fn from(directory: OwnedFd) -> Self {
        Self(Some(Arc::new(directory)))
    }
}

/// The size of a regular file, or an error for anything else.
pub(crate) fn require_regular(file: impl std::os::fd::AsFd) -> io::Result<u64> {
    let status = rustix::fs::fstat(file)?;
    match FileType::from_raw_mode(status.st_mode) {
        FileType::RegularFile => Ok(status.st_size as u64),
        FileType::Directory => Err(Errno::ISDIR.into()),
        _ => Err(io::Error::other("not a regular file")),
    }
}

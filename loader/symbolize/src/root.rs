//! Opening files that belong to somebody else.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// procfs, sysfs, debugfs and tracefs. Reading one of their regular files may consume a log or
/// drive a device.
const KERNEL_FILE_SYSTEMS: [u64; 4] = [0x9fa0, 0x6265_6572, 0x6462_6720, 0x7472_6163];

/// A directory that paths are resolved in as if it were `/`, such as a container's root.
#[derive(Clone, Debug)]
pub struct Root(Place);

#[derive(Clone, Debug)]
enum Place {
    Host,
    Directory(Arc<OwnedFd>),
    Unknown,
}

impl Root {
    /// The calling process's own view: its root, and its working directory for relative paths.
    pub fn host() -> Self {
        Self(Place::Host)
    }

    /// That of a process which is gone, and may have been in a container. Nothing is found in it.
    #[doc(hidden)]
    pub fn unknown() -> Self {
        Self(Place::Unknown)
    }

    /// Opens `directory`, such as `/proc/PID/root`. The root outlives that process.
    pub fn open(directory: impl AsRef<Path>) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(rustix::fs::open(directory.as_ref(), flags, Mode::empty())?.into())
    }

    /// Opens a regular file for reading. Neither `..` nor a symbolic link leads out of the root.
    /// A FIFO, a device or a file of `/proc` or `/sys` is refused without being opened.
    pub fn open_file(&self, path: impl AsRef<Path>) -> io::Result<File> {
        self.open_regular(path.as_ref(), OFlags::empty())
    }

    /// Like [`Self::open_file`], but it refuses a symbolic link: for a name that anybody could have
    /// taken.
    #[doc(hidden)]
    pub fn open_file_itself(&self, path: impl AsRef<Path>) -> io::Result<File> {
        self.open_regular(path.as_ref(), OFlags::NOFOLLOW)
    }

    /// Whether `path` leads to this very file. It is not opened.
    pub(crate) fn leads_to(&self, path: &Path, file: &File) -> bool {
        let identity = |status: rustix::fs::Stat| (status.st_dev, status.st_ino);
        let found = self.open_with(path, OFlags::PATH).and_then(rustix::fs::fstat).map(identity);
        found.is_ok() && found == rustix::fs::fstat(file).map(identity)
    }

    fn open_regular(&self, path: &Path, following: OFlags) -> io::Result<File> {
        let handle = self.open_with(path, OFlags::PATH | following)?;
        require_regular(&handle)?;
        if KERNEL_FILE_SYSTEMS.contains(&(rustix::fs::fstatfs(&handle)?.f_type as u64)) {
            return Err(io::Error::other("not a regular file, but one of the kernel's"));
        }
        // Reopening the handle leaves no moment in which the path can be swapped for a device.
        // Without `NONBLOCK`, a lease on the file would hold us up.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = match Self::host().open_with(&descriptor_path(&handle), flags) {
            Err(Errno::NOENT) => self.open_with(path, flags | following)?,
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
        matches!(self.0, Place::Host)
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
        let directory = match &self.0 {
            Place::Host => return rustix::fs::open(path, flags, Mode::empty()),
            Place::Directory(directory) => directory,
            Place::Unknown => return Err(Errno::NOENT),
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
        Self(Place::Directory(Arc::new(directory)))
    }
}

/// A path that leads to an open file, whatever has become of its name.
pub fn descriptor_path(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// The size of a regular file, or an error for anything else.
pub(crate) fn require_regular(file: impl AsFd) -> io::Result<u64> {
    let status = rustix::fs::fstat(file)?;
    match FileType::from_raw_mode(status.st_mode) {
        FileType::RegularFile => Ok(status.st_size as u64),
        FileType::Directory => Err(Errno::ISDIR.into()),
        FileType::Symlink => Err(io::Error::other("a symbolic link, which is not followed")),
        _ => Err(io::Error::other("not a regular file")),
    }
}

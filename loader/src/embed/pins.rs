//! The directory in which another loader finds our maps.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use aya::maps::MapData;
use ehbpf_fs::descriptor_path;

use crate::host::kernel::mount;
use crate::host::sys::FileSystem;

/// A directory of pinned maps. Dropping it removes the pins and directories that it has made.
pub struct Pins {
    directory: PathBuf,
    /// This descriptor holds a named directory's lock, or keeps a private mount alive.
    _handle: OwnedFd,
    made_directories: Vec<PathBuf>,
    pinned: Vec<PathBuf>,
}

impl Pins {
    /// Makes a private BPF file system, which needs no mount point and leaves nothing behind.
    pub fn private() -> Result<Self> {
        let root = mount::detached("bpf").map_err(|error| {
            anyhow!("can't make a BPF file system: {error}; run as root, or name a directory on one that is mounted")
        })?;
        let directory = descriptor_path(&root);
        Ok(Self { directory, _handle: root, made_directories: Vec::new(), pinned: Vec::new() })
    }

    /// Opens and locks the directory, and creates it if need be. It fails if another running ehbpf
    /// has the lock.
    pub fn at(directory: &Path) -> Result<Self> {
        let (shown, directory) = (directory.display(), std::path::absolute(directory)?);
        let missing = directory.ancestors().take_while(|path| !path.exists());
        let made_directories: Vec<_> = missing.map(Path::to_owned).collect();
        let nearest = directory.ancestors().nth(made_directories.len()).unwrap_or(&directory);
        ensure!(
            FileSystem::Bpf.holds_path(nearest),
            "{shown} is not on a BPF file system; mount one with `mount -t bpf bpf /sys/fs/bpf`, \
             and give a directory below it, such as /sys/fs/bpf/ehbpf"
        );
        let handle = fs::create_dir_all(&directory).and_then(|()| File::open(&directory));
        let handle = handle.with_context(|| {
            format!("can't make the directory {shown}, whose name may have no dot")
        })?;
        // The kernel releases the lock even if its holder is killed.
        match handle.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "another ehbpf keeps the maps in {shown} filled; stop it, or give another directory"
            ),
            locked => locked.with_context(|| format!("can't lock {shown}"))?,
        }
        Ok(Self { directory, _handle: handle.into(), made_directories, pinned: Vec::new() })
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Pins a map. It replaces any pin that an earlier run has left, or that another loader has
    /// created on finding none.
    pub fn pin(&mut self, name: &str, map: BorrowedFd<'_>) -> Result<()> {
        let path = self.directory.join(name);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed.with_context(|| format!("can't remove {}", path.display()))?,
        }
        MapData::from_fd(map.try_clone_to_owned()?)?
            .pin(&path)
            .with_context(|| format!("can't pin {}", path.display()))?;
        self.pinned.push(path);
        Ok(())
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        // Errors are ignored: somebody may have removed these, or added pins of their own.
        self.pinned.iter().for_each(|path| _ = fs::remove_file(path));
        self.made_directories.iter().for_each(|path| _ = fs::remove_dir(path));
    }
}

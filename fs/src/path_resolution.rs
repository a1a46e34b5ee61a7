//! Resolves a path one component at a time, so that each symbolic link on it can be checked.
//!
//! Whoever can put a link on a path chooses where the path ends, and so where root writes. The
//! kernel's `openat2`, and the crates over it, can refuse all links but can't judge one by its owner.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, PROC_SUPER_MAGIC, fstatfs, mkdirat, openat, readlinkat};
use rustix::io::Errno;
use rustix::process::geteuid;

/// The kernel's own limit on a chain of symbolic links.
pub const MAX_LINKS: usize = 40;

/// What [`walk`] has found at one component of a path.
pub enum PathStep<'a> {
    /// A directory, and its path without links.
    Directory(&'a File, &'a Path),
    /// A symbolic link, its path, and the directory that it is in.
    Link(&'a File, &'a Path, &'a File),
    /// The target of the innermost link that was being followed has resolved to this directory.
    EndOfLink(&'a File),
    /// The directory has no entry of this name. The visitor may create one, and the walk then goes on.
    Missing(&'a File, &'a OsStr),
}

/// Resolves `path` to a directory, and calls `visit` at each step. Returns an `O_PATH` descriptor
/// of the directory, and its path without links.
pub fn walk<E: From<io::Error>>(
    path: &Path,
    mut visit: impl FnMut(PathStep<'_>) -> Result<(), E>,
) -> Result<(File, PathBuf), E> {
    // In the queue of components, `None` marks the end of a link's target.
    let names = |path: &Path| VecDeque::from_iter(path.iter().map(OsString::from).map(Some));
    let (mut pending, mut links) = (names(path), 0);
    let first = if path.has_root() { "/" } else { "." };
    let (mut directory, mut reached) = (open_handle(CWD, first.as_ref())?, PathBuf::new());
    while let Some(name) = pending.pop_front() {
        let Some(name) = name else {
            visit(PathStep::EndOfLink(&directory))?;
            continue;
        };
        let next = match enter(&directory, &name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                visit(PathStep::Missing(&directory, &name))?;
                enter(&directory, &name)?
            }
            found => found?,
        };
        let (metadata, shown) = (next.metadata()?, reached.join(&name));
        if metadata.is_dir() {
            visit(PathStep::Directory(&next, &shown))?;
            (directory, reached) = (next, shown);
        } else if metadata.is_symlink() && links < MAX_LINKS {
            visit(PathStep::Link(&next, &shown, &directory))?;
            links += 1;
            pending = names(&read_link(&next)?).into_iter().chain([None]).chain(pending).collect();
        } else {
            let cause = if metadata.is_symlink() { Errno::LOOP } else { Errno::NOTDIR };
            return Err(io::Error::from(cause).into());
        }
    }
    Ok((directory, reached))
}

/// Like [`open_handle`], but tries `O_DIRECTORY` first, because only that mounts an automount point.
fn enter(directory: &File, name: &OsStr) -> io::Result<File> {
    match open_in(directory, name, OFlags::PATH | OFlags::DIRECTORY) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => open_handle(directory, name),
        entered => entered,
    }
}

/// Creates a directory. It is no error if another process has just created it.
pub fn make_directory(parent: &File, name: &OsStr, mode: u32) -> io::Result<()> {
    match mkdirat(parent, name, Mode::from_raw_mode(mode)) {
        Err(Errno::EXIST) => Ok(()),
        made => Ok(made?),
    }
}

/// Returns an `O_PATH` descriptor of the entry `name`, which has no effect on a FIFO or a device.
pub fn open_handle(directory: impl AsFd, name: &OsStr) -> io::Result<File> {
    open_in(directory, name, OFlags::PATH)
}

/// Opens the entry `name` without following a symbolic link. Links in `/proc` are followed, because
/// they lead to an open file or to a process's root, and not to the path that they show.
pub fn open_in(directory: impl AsFd, name: &OsStr, flags: OFlags) -> io::Result<File> {
    let links = if is_in_proc(&directory) { OFlags::empty() } else { OFlags::NOFOLLOW };
    Ok(openat(directory, name, flags | links | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// Returns whether the directory is in `/proc`.
pub fn is_in_proc(directory: impl AsFd) -> bool {
    fstatfs(directory).is_ok_and(|system| system.f_type == PROC_SUPER_MAGIC)
}

/// Reads the target of a link that [`open_handle`] returned.
pub fn read_link(link: &File) -> io::Result<PathBuf> {
    Ok(OsString::from_vec(readlinkat(link, "", Vec::new())?.into_bytes()).into())
}

/// The symbolic links of other users that root has followed on the path of a file that it will write.
///
/// Such a link must not let its owner redirect the write to a place where they couldn't write
/// themselves. So the link's target, or else the rest of the path, must reach a directory that
/// belongs to the link's owner.
#[derive(Clone, Debug, Default)]
pub struct ForeignLinks(Vec<ForeignLink>);

#[derive(Clone, Debug)]
struct ForeignLink {
    owner: u32,
    path: PathBuf,
    /// Whether the link's target has been resolved. The link's owner didn't choose the components
    /// that follow.
    is_resolved: bool,
    /// Whether the path has since reached a directory of the link's owner, and has not left it by `..`.
    has_reached_owner: bool,
}

impl ForeignLinks {
    /// Opens the directory at `path` in order to write in it. Calls `create` for each missing component.
    pub fn open_to_write(
        mut self,
        path: &Path,
        create: impl FnMut(&File, &OsStr) -> io::Result<()>,
    ) -> io::Result<File> {
        let directory = self.open_directory(path, create)?;
        self.check_destination(&directory).map(|()| directory)
    }

    /// Like [`Self::open_to_write`], but without [`Self::check_destination`]. Use it when the next
    /// component may be a link, so that this directory need not be the one that is written in.
    pub fn open_directory(
        &mut self,
        path: &Path,
        mut create: impl FnMut(&File, &OsStr) -> io::Result<()>,
    ) -> io::Result<File> {
        // For each link that is being followed, the number of foreign links that came before it.
        let mut noted_before = Vec::new();
        let walked = walk(path, |step| match step {
            PathStep::Directory(directory, path) => self.enter(directory, path),
            PathStep::Link(link, path, directory) => {
                noted_before.push(self.0.len());
                self.follow(link, path, directory)
            }
            PathStep::EndOfLink(directory) => {
                let first = noted_before.pop().unwrap_or(self.0.len());
                self.0[first..].iter_mut().for_each(|link| link.is_resolved = true);
                self.arrive(directory)
            }
            // As with `mkdir -p`, a dangling link is an error.
            PathStep::Missing(..) if self.0.iter().any(|link| !link.is_resolved) => Ok(()),
            PathStep::Missing(parent, name) => {
                self.check_destination(parent).and_then(|()| create(parent, name))
            }
        });
        walked.map(|(directory, _)| directory)
    }

    /// Records that the link at `path`, in `directory`, is being followed. Fails if that is not safe.
    pub fn follow(&mut self, link: &File, path: &Path, directory: &File) -> io::Result<()> {
        check_shared_directory(link, path, directory)?;
        let owner = link.metadata()?.uid();
        // In a user namespace, the files of the machine's root may appear to belong to `nobody`.
        if owner != 0 && geteuid().is_root() && owner != Path::new("/").metadata()?.uid() {
            self.0.push(ForeignLink {
                owner,
                path: path.into(),
                is_resolved: false,
                has_reached_owner: false,
            });
        }
        Ok(())
    }

    /// Refuses to write in a directory that another user has chosen, unless it is their own.
    pub fn check_destination(&self, directory: &File) -> io::Result<()> {
        let owner = directory.metadata()?.uid();
        self.refuse(|link| link.owner != owner)
    }

    /// Updates the links' state as the path enters `directory`.
    fn enter(&mut self, directory: &File, path: &Path) -> io::Result<()> {
        if path.ends_with("..") {
            self.0.iter_mut().for_each(|link| link.has_reached_owner = false);
        }
        // A user owns `/proc/PID`, but not the files that they have opened to read, nor what
        // they have mounted in a namespace of their own.
        self.refuse(|_| is_in_proc(directory))?;
        self.arrive(directory)
    }

    fn arrive(&mut self, directory: &File) -> io::Result<()> {
        for link in self.0.iter_mut().filter(|link| link.is_resolved && !link.has_reached_owner) {
            link.has_reached_owner = directory.metadata()?.uid() == link.owner;
        }
        Ok(())
    }

    fn refuse(&self, is_unsafe: impl Fn(&ForeignLink) -> bool) -> io::Result<()> {
        match self.0.iter().find(|link| !link.has_reached_owner && is_unsafe(link)) {
            None => Ok(()),
            Some(ForeignLink { owner, path, .. }) => Err(io::Error::other(format!(
                "{path:?} is a symbolic link of uid {owner} to a place that isn't theirs; \
                 if that is meant, name the place itself"
            ))),
        }
    }
}

/// Refuses another user's link or FIFO in a sticky, world-writable directory such as `/tmp`.
///
/// This is the rule of `fs.protected_symlinks` and `fs.protected_fifos`. The kernel can't apply it
/// to links that we resolve ourselves, or to a FIFO that we open without `O_CREAT`.
pub fn check_shared_directory(found: &File, path: &Path, directory: &File) -> io::Result<()> {
    let (found, directory) = (found.metadata()?, directory.metadata()?);
    let shared = Mode::from_raw_mode(directory.mode()).contains(Mode::SVTX | Mode::WOTH);
    if shared && ![geteuid().as_raw(), directory.uid()].contains(&found.uid()) {
        let kind = if found.is_symlink() { "symbolic link" } else { "FIFO" };
        return Err(io::Error::other(format!(
            "{path:?} is another user's {kind} in a shared directory; choose another name"
        )));
    }
    Ok(())
}

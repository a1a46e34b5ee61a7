//! Follows a path one name at a time, since whoever can put a symbolic link on it chooses where it ends.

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

/// What [`walk`] has met.
pub enum Step<'a> {
    /// A directory, and its path without links.
    Directory(&'a File, &'a Path),
    /// A symbolic link, its path, and the directory that it is in.
    Link(&'a File, &'a Path, &'a File),
    /// The target of the latest link that has not yet ended is this directory.
    EndOfLink(&'a File),
    /// A directory lacks this name, which may be created now.
    Missing(&'a File, &'a OsStr),
}

/// Gives the directory at `path`, as a descriptor that is only for finding names in it, and its
/// path without links.
pub fn walk<E: From<io::Error>>(
    path: &Path,
    mut visit: impl FnMut(Step<'_>) -> Result<(), E>,
) -> Result<(File, PathBuf), E> {
    // `None` ends a link's target.
    let names = |path: &Path| VecDeque::from_iter(path.iter().map(OsString::from).map(Some));
    let (mut pending, mut links) = (names(path), 0);
    let first = if path.has_root() { "/" } else { "." };
    let (mut directory, mut reached) = (locate(CWD, first.as_ref())?, PathBuf::new());
    while let Some(name) = pending.pop_front() {
        let Some(name) = name else {
            visit(Step::EndOfLink(&directory))?;
            continue;
        };
        let next = match enter(&directory, &name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                visit(Step::Missing(&directory, &name))?;
                enter(&directory, &name)?
            }
            found => found?,
        };
        let (metadata, shown) = (next.metadata()?, reached.join(&name));
        if metadata.is_dir() {
            visit(Step::Directory(&next, &shown))?;
            (directory, reached) = (next, shown);
        } else if metadata.is_symlink() && links < MAX_LINKS {
            visit(Step::Link(&next, &shown, &directory))?;
            links += 1;
            pending = names(&read_link(&next)?).into_iter().chain([None]).chain(pending).collect();
        } else {
            let cause = if metadata.is_symlink() { Errno::LOOP } else { Errno::NOTDIR };
            return Err(io::Error::from(cause).into());
        }
    }
    Ok((directory, reached))
}

/// Like [`locate`]. An automount point is mounted only if it is asked for as a directory.
fn enter(directory: &File, name: &OsStr) -> io::Result<File> {
    match open_in(directory, name, OFlags::PATH | OFlags::DIRECTORY) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => locate(directory, name),
        entered => entered,
    }
}

/// Somebody else may be making it too.
pub fn make_directory(parent: &File, name: &OsStr, mode: u32) -> io::Result<()> {
    match mkdirat(parent, name, Mode::from_raw_mode(mode)) {
        Err(Errno::EXIST) => Ok(()),
        made => Ok(made?),
    }
}

/// Holds what has this name without opening it.
pub fn locate(directory: impl AsFd, name: &OsStr) -> io::Result<File> {
    open_in(directory, name, OFlags::PATH)
}

/// Follows no link, unless it is in `/proc`: those lead to an open file or to a process's root,
/// and not to the path that they show.
pub fn open_in(directory: impl AsFd, name: &OsStr, flags: OFlags) -> io::Result<File> {
    let links = if is_in_proc(&directory) { OFlags::empty() } else { OFlags::NOFOLLOW };
    Ok(openat(directory, name, flags | links | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// Whether this is a directory of `/proc`.
pub fn is_in_proc(directory: impl AsFd) -> bool {
    fstatfs(directory).is_ok_and(|system| system.f_type == PROC_SUPER_MAGIC)
}

/// Reads the target of a link that [`locate`] gave.
pub fn read_link(link: &File) -> io::Result<PathBuf> {
    Ok(OsString::from_vec(readlinkat(link, "", Vec::new())?.into_bytes()).into())
}

/// The links of other users that root has followed on the way to where it will write. Each must
/// lead to a directory of its owner: by itself, or else with the rest of the way.
#[derive(Clone, Debug, Default)]
pub struct ForeignLinks(Vec<ForeignLink>);

#[derive(Clone, Debug)]
struct ForeignLink {
    owner: u32,
    path: PathBuf,
    /// The names of its target are used up, so its owner didn't choose those that come now.
    has_ended: bool,
    /// Since then the way has reached a directory of its owner, and has not gone up.
    is_home: bool,
}

impl ForeignLinks {
    /// Gives the directory at `path`, to write in. `create` is called for each name that is missing.
    pub fn open_to_write(
        mut self,
        path: &Path,
        create: impl FnMut(&File, &OsStr) -> io::Result<()>,
    ) -> io::Result<File> {
        let directory = self.pass_through(path, create)?;
        self.allow(&directory).map(|()| directory)
    }

    /// Opens a directory that the path may only pass through, so it need not be allowed as the path's
    /// end.
    pub fn pass_through(
        &mut self,
        path: &Path,
        mut create: impl FnMut(&File, &OsStr) -> io::Result<()>,
    ) -> io::Result<File> {
        // For each link that is being followed, how many we had noted before it.
        let mut noted_before = Vec::new();
        let walked = walk(path, |step| match step {
            Step::Directory(directory, path) => self.enter(directory, path),
            Step::Link(link, path, directory) => {
                noted_before.push(self.0.len());
                self.follow(link, path, directory)
            }
            Step::EndOfLink(directory) => {
                let first = noted_before.pop().unwrap_or(self.0.len());
                self.0[first..].iter_mut().for_each(|link| link.has_ended = true);
                self.arrive(directory)
            }
            // As with `mkdir -p`, a dangling link is an error.
            Step::Missing(..) if self.0.iter().any(|link| !link.has_ended) => Ok(()),
            Step::Missing(parent, name) => self.allow(parent).and_then(|()| create(parent, name)),
        });
        walked.map(|(directory, _)| directory)
    }

    /// Takes note of the link at `path`, in `directory`, or refuses it.
    pub fn follow(&mut self, link: &File, path: &Path, directory: &File) -> io::Result<()> {
        check_not_planted(link, path, directory)?;
        let owner = link.metadata()?.uid();
        // In a user namespace, what the machine's root owns may seem to be nobody's.
        if owner != 0 && geteuid().is_root() && owner != Path::new("/").metadata()?.uid() {
            self.0.push(ForeignLink { owner, path: path.into(), has_ended: false, is_home: false });
        }
        Ok(())
    }

    /// Refuses to write in a directory that another user has chosen, unless it is their own.
    pub fn allow(&self, directory: &File) -> io::Result<()> {
        let owner = directory.metadata()?.uid();
        self.refuse(|link| link.owner != owner)
    }

    fn enter(&mut self, directory: &File, path: &Path) -> io::Result<()> {
        if path.ends_with("..") {
            self.0.iter_mut().for_each(|link| link.is_home = false);
        }
        // A user owns `/proc/PID`, but not the files that they have opened to read, nor what
        // they have mounted in a namespace of their own.
        self.refuse(|_| is_in_proc(directory))?;
        self.arrive(directory)
    }

    fn arrive(&mut self, directory: &File) -> io::Result<()> {
        for link in self.0.iter_mut().filter(|link| link.has_ended && !link.is_home) {
            link.is_home = directory.metadata()?.uid() == link.owner;
        }
        Ok(())
    }

    fn refuse(&self, is_astray: impl Fn(&ForeignLink) -> bool) -> io::Result<()> {
        match self.0.iter().find(|link| !link.is_home && is_astray(link)) {
            None => Ok(()),
            Some(ForeignLink { owner, path, .. }) => Err(io::Error::other(format!(
                "{path:?} is a symbolic link of uid {owner} to a place that isn't theirs; \
                 if that is meant, name the place itself"
            ))),
        }
    }
}

/// The rule of `fs.protected_symlinks` and `fs.protected_fifos`, for what is at `path`. The kernel
/// can't apply it to links that we read, or to what we open without creating.
pub fn check_not_planted(found: &File, path: &Path, directory: &File) -> io::Result<()> {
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

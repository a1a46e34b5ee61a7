//! Where bytes go: a file that is replaced whole or not at all, or a stream.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use rustix::fs::{Access, AtFlags, CWD, Mode, PROC_SUPER_MAGIC, accessat, statfs};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::draft::{Draft, directory_of};
use super::{Caller, terminal_safe};

/// The kernel's own limit on a chain of symbolic links.
const MAX_LINKS: usize = 40;

/// A place that was found to be writable.
#[derive(Debug)]
pub struct Destination {
    path: PathBuf,
    caller: Option<Caller>,
    backup: Option<PathBuf>,
    /// Permissions that the file never gets.
    withheld: Mode,
    target: Target,
}

#[derive(Debug, PartialEq, Eq)]
enum Target {
    StandardOutput,
    /// A device, a FIFO or an inherited descriptor, which is written in place.
    Stream,
    /// A regular file, present or not, at the end of any symbolic links.
    File(PathBuf),
}

/// Writes `path` whole or not at all. See [`Destination`] to check it ahead of time.
pub fn write_whole(
    path: &Path,
    caller: Option<&Caller>,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    Destination::prepare(path, caller)?.write(fill)
}

impl Destination {
    /// Checks that `path` can be written, by `caller` if there is one, and changes nothing.
    /// `-` is standard output.
    pub fn prepare(path: &Path, caller: Option<&Caller>) -> Result<Self> {
        let target = act(caller, || {
            let target = resolve(path)?;
            if let Target::File(file) = &target {
                Draft::create(file, Mode::empty())?;
            }
            Ok(target)
        });
        Ok(Self {
            path: path.to_owned(),
            caller: caller.cloned(),
            backup: None,
            withheld: Mode::empty(),
            target: target.map_err(|error| explain(path, caller, &error))?,
        })
    }

    /// Has the file that is replaced kept as `backup`.
    pub(super) fn keep_old_as(&mut self, backup: &Path) {
        self.backup = Some(backup.to_owned());
    }

    /// Lets only the file's owner write to it, whatever the umask or the file that it replaces.
    pub(crate) fn writable_only_by_owner(mut self) -> Self {
        self.withheld = Mode::WGRP | Mode::WOTH;
        self
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_stdout(&self) -> bool {
        self.target == Target::StandardOutput
    }

    pub(super) fn is_file(&self) -> bool {
        matches!(self.target, Target::File(_))
    }

    pub(super) fn is_terminal(&self) -> bool {
        self.is_stdout() && io::stdout().is_terminal()
    }

    /// `fill` gets a buffered writer. A reader that went away is not an error.
    pub fn write(&self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        match self.try_write(fill) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                Err(explain(&self.path, self.caller.as_ref(), &error))
            }
            _ => Ok(()),
        }
    }

    fn try_write(&self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        let caller = self.caller.as_ref();
        match &self.target {
            Target::StandardOutput => buffered(io::stdout().lock(), fill),
            Target::Stream => {
                let open = || OpenOptions::new().append(true).open(&self.path);
                buffered::<File>(act(caller, open)?, fill)
            }
            Target::File(path) => {
                // The profiled command may have removed the directory and made it anew, so the
                // draft of `prepare` was not kept.
                let draft = act(caller, || Draft::create(path, self.withheld))?;
                buffered(draft.file(), fill)?;
                act(caller, || draft.publish(path, self.backup.as_deref(), self.withheld))
            }
        }
    }
}

pub(crate) fn act<T: Send>(
    caller: Option<&Caller>,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    match caller {
        Some(caller) => caller.act(work),
        None => work(),
    }
}

fn buffered<W: Write>(
    sink: W,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut writer = BufWriter::with_capacity(1 << 16, sink);
    fill(&mut writer)?;
    writer.flush()
}

fn resolve(path: &Path) -> io::Result<Target> {
    if path == Path::new("-") {
        return Ok(Target::StandardOutput);
    }
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        if path.as_os_str().as_bytes().ends_with(b"/") {
            return Err(Errno::ISDIR.into());
        }
        let metadata = match fs::symlink_metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound && path.file_name().is_some() => {
                return Ok(Target::File(path));
            }
            found => found?,
        };
        let directory = directory_of(&path);
        if metadata.is_dir() {
            return Err(Errno::ISDIR.into());
        } else if metadata.file_type().is_socket() {
            return Err(io::Error::other("it is a socket; name a file or a FIFO"));
        } else if metadata.is_file() {
            check_writable(&path)?;
            check_replaceable(&fs::metadata(directory)?, &metadata)?;
            return Ok(Target::File(path));
        } else if !metadata.is_symlink() {
            return check_writable(&path).map(|()| Target::Stream);
        } else if statfs(directory)?.f_type == PROC_SUPER_MAGIC {
            // Where /dev/stdout and /dev/fd/N lead: an open file, whatever its name.
            let ours = directory.canonicalize()? == Path::new("/proc/self/fd").canonicalize()?;
            if ours && path.ends_with("1") {
                return Ok(Target::StandardOutput);
            }
            return check_writable(&path).map(|()| Target::Stream);
        }
        check_followable(&fs::metadata(directory)?, &metadata)?;
        path = directory.join(fs::read_link(&path)?);
    }
    Err(Errno::LOOP.into())
}

fn check_writable(path: &Path) -> io::Result<()> {
    Ok(accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS)?)
}

/// In a sticky directory such as /tmp, only an owner or root can rename over a file.
fn check_replaceable(directory: &fs::Metadata, file: &fs::Metadata) -> io::Result<()> {
    let sticky = Mode::from_raw_mode(directory.mode()).contains(Mode::SVTX);
    if sticky && ![0, directory.uid(), file.uid()].contains(&geteuid().as_raw()) {
        return Err(Errno::PERM.into());
    }
    Ok(())
}

/// The rule of `fs.protected_symlinks`, which the kernel can't apply to links that we read.
fn check_followable(directory: &fs::Metadata, link: &fs::Metadata) -> io::Result<()> {
    let shared = Mode::from_raw_mode(directory.mode()).contains(Mode::SVTX | Mode::WOTH);
    if shared && ![geteuid().as_raw(), directory.uid()].contains(&link.uid()) {
        let cause = "it is another user's symbolic link in a shared directory; choose another name";
        return Err(io::Error::other(cause));
    }
    Ok(())
}

fn explain(path: &Path, caller: Option<&Caller>, error: &io::Error) -> anyhow::Error {
    let cause = match (error.kind(), caller) {
        (ErrorKind::NotFound, _) => {
            "its directory does not exist; create it, or choose another path".to_owned()
        }
        (ErrorKind::IsADirectory, _) => "it is a directory; name a file in it".to_owned(),
        (ErrorKind::PermissionDenied, Some(caller)) => format!(
            "permission denied to uid {}, who ran sudo and so owns the outputs; \
             choose a file and a directory that this user can write to",
            caller.uid
        ),
        (ErrorKind::PermissionDenied, None) => {
            "permission denied; choose a file and a directory that you can write to".to_owned()
        }
        (ErrorKind::StorageFull | ErrorKind::QuotaExceeded, _) => {
            "there is no space left; free some, or choose another path".to_owned()
        }
        _ if error.raw_os_error().is_some() => format!("{error}; choose another path"),
        _ => error.to_string(),
    };
    let path = terminal_safe(path.as_os_str().as_bytes());
    anyhow!("cannot write '{path}': {cause}")
}

//! What an output's path leads to, and whether another user could have chosen that.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use ehbpf_symbolize::way::{self, ForeignLinks, MAX_LINKS, Step};
use rustix::fs::{Access, AtFlags, Mode, accessat};
use rustix::io::Errno;
use rustix::process::geteuid;

/// The last name of each path is no symbolic link, unless it is in `/proc`.
#[derive(Debug, PartialEq, Eq)]
pub enum Target {
    StandardOutput,
    /// A device, a FIFO or an inherited descriptor, which is written in place.
    Stream(PathBuf),
    /// A regular file, present or not.
    File(PathBuf),
}

pub fn resolve(path: &Path) -> io::Result<Target> {
    if path == Path::new("-") {
        return Ok(Target::StandardOutput);
    }
    let (mut path, mut links) = (path.to_owned(), ForeignLinks::default());
    for _ in 0..MAX_LINKS {
        let is_directory = |end: &&[u8]| path.as_os_str().as_bytes().ends_with(end);
        let name = path.file_name().filter(|_| ![&b"/"[..], b"/."].iter().any(is_directory));
        let name = name.ok_or(Errno::ISDIR)?;
        let directory = walk_to_parent(&path, &mut links)?;
        let found = match way::locate(&directory, name) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return links.allow(&directory).map(|()| Target::File(path));
            }
            found => found?,
        };
        let (metadata, around) = (found.metadata()?, directory.metadata()?);
        if metadata.is_symlink() {
            check_not_planted(&around, &metadata, "symbolic link")?;
            links.note(&metadata, &path);
            path = parent(&path).join(way::read_link(&found)?);
            continue;
        }
        links.allow(&directory)?;
        // Where /dev/stdout and /dev/fd/N lead: an open file, whatever its name.
        let is_open_file = way::is_in_proc(&directory);
        let is_ours =
            || parent(&path).canonicalize().ok() == Path::new("/proc/self/fd").canonicalize().ok();
        if is_open_file && name == "1" && is_ours() {
            return Ok(Target::StandardOutput);
        } else if metadata.is_dir() {
            return Err(Errno::ISDIR.into());
        } else if metadata.file_type().is_socket() {
            return Err(io::Error::other("it is a socket; name a file or a FIFO"));
        }
        accessat(&directory, name, Access::WRITE_OK, AtFlags::EACCESS)?;
        return if metadata.is_file() && !is_open_file {
            check_replaceable(&around, &metadata).map(|()| Target::File(path))
        } else {
            check_not_planted(&around, &metadata, "FIFO").map(|()| Target::Stream(path))
        };
    }
    Err(Errno::LOOP.into())
}

/// The directory of a target's path as it is now.
pub fn directory_of(path: &Path) -> io::Result<File> {
    way::open_to_write(parent(path), |_, _| Ok(()))
}

/// Creates what is missing of a directory for outputs.
pub fn create_directory(path: &Path, mode: u32) -> io::Result<()> {
    way::open_to_write(path, |parent, name| way::make_directory(parent, name, mode)).map(drop)
}

fn walk_to_parent(path: &Path, links: &mut ForeignLinks) -> io::Result<File> {
    let walked = way::walk(parent(path), |step| {
        if let Step::Found(_, metadata, path) = step {
            links.note(metadata, path);
        }
        Ok(())
    });
    walked.map(|(directory, _)| directory)
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// In a sticky directory such as /tmp, only an owner or root can rename over a file.
fn check_replaceable(directory: &Metadata, file: &Metadata) -> io::Result<()> {
    let sticky = Mode::from_raw_mode(directory.mode()).contains(Mode::SVTX);
    if sticky && ![0, directory.uid(), file.uid()].contains(&geteuid().as_raw()) {
        return Err(Errno::PERM.into());
    }
    Ok(())
}

/// The rule of `fs.protected_symlinks` and `fs.protected_fifos`. The kernel can't apply it to links
/// that we read, or to what we open without creating.
fn check_not_planted(directory: &Metadata, found: &Metadata, kind: &str) -> io::Result<()> {
    let shared = Mode::from_raw_mode(directory.mode()).contains(Mode::SVTX | Mode::WOTH);
    if shared && ![geteuid().as_raw(), directory.uid()].contains(&found.uid()) {
        let cause =
            format!("it is another user's {kind} in a shared directory; choose another name");
        return Err(io::Error::other(cause));
    }
    Ok(())
}

//! Resolves an output's path, and checks that another user could not have redirected it.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use ehbpf_fs::path_resolution::{self, ForeignLinks, MAX_LINKS};
use rustix::fs::{Access, AtFlags, Mode, accessat, unlinkat};
use rustix::io::Errno;
use rustix::process::geteuid;

#[derive(Debug)]
pub enum ResolvedOutput {
    StandardOutput,
    /// A device, a FIFO or an inherited descriptor, which is written in place.
    Stream(OutputPath),
    /// A regular file, which need not exist yet.
    File(OutputPath),
}

#[derive(Debug)]
pub struct OutputPath {
    /// The path's last component is not a symbolic link, unless it is in `/proc`.
    path: PathBuf,
    /// The symbolic links of other users that were followed to reach `path`.
    links: ForeignLinks,
}

impl OutputPath {
    /// Opens the directory that the path's parent leads to now.
    pub fn directory(&self) -> io::Result<File> {
        self.links.clone().open_to_write(parent(&self.path), |_, _| Ok(()))
    }

    pub fn name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }
}

pub fn resolve(path: &Path) -> io::Result<ResolvedOutput> {
    if path == Path::new("-") {
        return Ok(ResolvedOutput::StandardOutput);
    }
    let (mut path, mut links) = (path.to_owned(), ForeignLinks::default());
    for _ in 0..MAX_LINKS {
        let is_directory = |end: &&[u8]| path.as_os_str().as_bytes().ends_with(end);
        let name = path.file_name().filter(|_| ![&b"/"[..], b"/."].iter().any(is_directory));
        let name = name.ok_or(Errno::ISDIR)?;
        let directory = links.open_directory(parent(&path), |_, _| Ok(()))?;
        let found = match path_resolution::open_handle(&directory, name) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return links
                    .check_destination(&directory)
                    .map(|()| ResolvedOutput::File(OutputPath { path, links }));
            }
            found => found?,
        };
        let metadata = found.metadata()?;
        if metadata.is_symlink() {
            links.follow(&found, &path, &directory)?;
            path = parent(&path).join(path_resolution::read_link(&found)?);
            continue;
        }
        links.check_destination(&directory)?;
        // /dev/stdout and /dev/fd/N lead into /proc, where a name stands for an open file.
        let is_open_file = path_resolution::is_in_proc(&directory);
        let is_ours =
            || parent(&path).canonicalize().ok() == Path::new("/proc/self/fd").canonicalize().ok();
        if is_open_file && name == "1" && is_ours() {
            return Ok(ResolvedOutput::StandardOutput);
        } else if metadata.is_dir() {
            return Err(Errno::ISDIR.into());
        } else if metadata.file_type().is_socket() {
            return Err(io::Error::other("it is a socket; name a file or a FIFO"));
        }
        accessat(&directory, name, Access::WRITE_OK, AtFlags::EACCESS)?;
        if metadata.is_file() && !is_open_file {
            check_replaceable(&directory.metadata()?, &metadata)?;
            return Ok(ResolvedOutput::File(OutputPath { path, links }));
        }
        path_resolution::check_shared_directory(&found, &path, &directory)?;
        return Ok(ResolvedOutput::Stream(OutputPath { path, links }));
    }
    Err(Errno::LOOP.into())
}

/// Creates a directory for outputs, and any missing parents.
pub fn create_directory(path: &Path, mode: u32) -> io::Result<()> {
    let create = |parent: &File, name: &OsStr| path_resolution::make_directory(parent, name, mode);
    ForeignLinks::default().open_to_write(path, create).map(drop)
}

/// Deletes an output. Its path is checked in the same way as for a write.
pub fn remove_file(path: &Path) -> io::Result<()> {
    let place = OutputPath { path: path.to_owned(), links: ForeignLinks::default() };
    Ok(unlinkat(place.directory()?, place.name(), AtFlags::empty())?)
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Checks that we may replace the file. In a sticky directory such as /tmp, only root, or the owner
/// of the file or of the directory, may rename over it.
fn check_replaceable(directory: &Metadata, file: &Metadata) -> io::Result<()> {
    let sticky = Mode::from_raw_mode(directory.mode()).contains(Mode::SVTX);
    if sticky && ![0, directory.uid(), file.uid()].contains(&geteuid().as_raw()) {
        return Err(Errno::PERM.into());
    }
    Ok(())
}

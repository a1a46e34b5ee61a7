//! Expands the arguments of `compile` to a list of files.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use foldhash::HashSet;

pub struct InputFile {
    pub path: PathBuf,
    /// Whether the file was itself an argument, rather than found in a directory.
    pub is_named: bool,
    /// The directory argument that the file was found in, if that is a root file system with debug
    /// files.
    pub root: Option<PathBuf>,
}

/// Returns the files in a fixed order, and the paths that couldn't be read.
///
/// In a directory, each file counts once and symbolic links are skipped: in a sysroot they point
/// out of it, or at files that are there under their own names.
pub fn expand(arguments: &[PathBuf]) -> (Vec<InputFile>, Vec<(PathBuf, io::Error)>) {
    let (mut files, mut unreadable) = (Vec::new(), Vec::new());
    let mut seen = HashSet::default();
    let mut pending: Vec<_> = arguments.iter().rev().map(|path| (path.clone(), true)).collect();
    let mut root = None;
    while let Some((path, is_named)) = pending.pop() {
        if is_named {
            root = has_debug_files(&path).then(|| path.clone());
        }
        let metadata = if is_named { fs::metadata(&path) } else { fs::symlink_metadata(&path) };
        let visit = |metadata: Metadata| {
            let is_new = seen.insert((metadata.dev(), metadata.ino()));
            if metadata.is_dir() && is_new {
                let entries = fs::read_dir(&path)?.map(|entry| Ok((entry?.path(), false)));
                let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
                entries.sort_by(|a, b| b.cmp(a));
                pending.extend(entries);
            } else if !metadata.is_dir() && (is_named || (is_new && metadata.is_file())) {
                files.push(InputFile { path: path.clone(), is_named, root: root.clone() });
            }
            Ok(())
        };
        if let Err(error) = metadata.and_then(visit) {
            unreadable.push((path, error));
        }
    }
    (files, unreadable)
}

fn has_debug_files(tree: &Path) -> bool {
    tree.join("usr/lib/debug").symlink_metadata().is_ok()
}

//! Atomic files and path resolution, as one user. The loader's tests cover other users' links.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::Path;

use ehbpf_fs::path_resolution::{ForeignLinks, make_directory, walk};
use ehbpf_fs::{AtomicFile, Root};
use rustix::fs::Mode;
use rustix::io::Errno;

fn atomic_file(directory: &Path, text: &str) -> AtomicFile {
    let file = AtomicFile::new(File::open(directory).unwrap().into(), Mode::RWXU).unwrap();
    file.file().write_all(text.as_bytes()).unwrap();
    file
}

fn names(directory: &Path) -> BTreeSet<String> {
    let entries = fs::read_dir(directory).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// This is one test because a process cleans each directory inode only once, and a second test's
/// directory could reuse the inode of the first.
#[test]
fn a_file_is_replaced_only_by_persist_and_abandoned_files_are_removed() {
    let directory = tempfile::tempdir().unwrap();
    let (directory, out) = (directory.path(), directory.path().join("out"));
    File::create(directory.join(".ehbpf-draft-abandoned")).unwrap();
    let in_use = File::create(directory.join(".ehbpf-draft-in-use")).unwrap();
    in_use.lock().unwrap();
    atomic_file(directory, "first").persist("out".as_ref()).unwrap();
    drop(atomic_file(directory, "dropped"));
    let mut second = atomic_file(directory, "second");
    assert_eq!(fs::read_to_string(&out).unwrap(), "first");
    second.persist("out".as_ref()).unwrap();
    assert_eq!(fs::read_to_string(&out).unwrap(), "second");
    assert_eq!(names(directory), [".ehbpf-draft-in-use", "out"].map(String::from).into());
}

#[test]
fn a_path_is_resolved_through_links_but_not_loops() {
    let directory = tempfile::tempdir().unwrap();
    let top = directory.path().canonicalize().unwrap();
    fs::create_dir(top.join("real")).unwrap();
    symlink("real", top.join("link")).unwrap();
    symlink("loop", top.join("loop")).unwrap();
    let create = |parent: &File, name: &_| make_directory(parent, name, 0o700);
    ForeignLinks::default().open_to_write(&top.join("link/a/b"), create).unwrap();

    let resolve = |path| walk(&top.join(path), |_| io::Result::Ok(())).map(|(_, path)| path);
    assert_eq!(resolve("link/a/b").unwrap(), top.join("real/a/b"));
    assert_eq!(Errno::from_io_error(&resolve("loop").unwrap_err()), Some(Errno::LOOP));
}

#[test]
fn an_absolute_link_stays_inside_its_root() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("file"), "inside").unwrap();
    symlink("/../file", directory.path().join("link")).unwrap();
    let root = Root::open(&directory).unwrap();
    assert_eq!(io::read_to_string(root.open_file("link").unwrap()).unwrap(), "inside");
    assert!(root.open_file_nofollow("link").is_err());
}

//! What a test needs of this machine, and where its files are.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

pub use crate::skip::skip;

/// Returns whether we are root. If not, it reports the test as skipped, and the test should return.
#[must_use]
pub fn is_root() -> bool {
    let root = rustix::process::geteuid().is_root();
    if !root {
        skip("it needs root; run scripts/test");
    }
    root
}

/// Gives this test, and the processes that it starts, the CPUs ahead of the other tests. It needs
/// root. `scripts/test` runs more tests than there are CPUs, so a test that fails when it has to
/// wait for a CPU calls this.
pub fn raise_priority() {
    // On Linux this changes only the calling thread. A container may refuse it even to root.
    let _ = rustix::process::setpriority_process(None, -10);
}

/// The `ehbpf` command: this crate's fresh build of it, unless `EHBPF` names another.
pub fn ehbpf() -> PathBuf {
    let built = || profile_dir().join("ehbpf-under-test");
    env::var_os("EHBPF").map_or_else(built, PathBuf::from)
}

/// A file of this crate.
pub(crate) fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Returns a directory under `target/` that lasts between runs, and a lock to hold while writing
/// it.
pub fn locked_directory(name: &str) -> (PathBuf, File) {
    let directory = profile_dir().with_file_name(name);
    fs::create_dir_all(&directory).unwrap();
    let lock = File::create(directory.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    (directory, lock)
}

/// `target/debug`, found from `target/debug/deps/TEST`.
pub fn profile_dir() -> PathBuf {
    let test = env::current_exe().unwrap();
    test.ancestors().nth(2).unwrap().to_owned()
}

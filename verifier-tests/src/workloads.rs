//! Small programs whose stacks are known. They are built once, into `target/workloads`.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use crate::guest::arm64_root;
use crate::machine::{locked_directory, skip, source};

const SCRIPT: &str = "workloads/build.sh";
/// Where `build.sh` lists each missing tool and the cases that need it.
const LEFT_OUT: &str = "left-out";

static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
    build("workloads", |directory| Command::new(source(SCRIPT)).arg(directory).output())
});
static AARCH64: LazyLock<PathBuf> = LazyLock::new(|| build_for_aarch64("none"));
static PROTECTED: LazyLock<PathBuf> = LazyLock::new(|| build_for_aarch64("standard"));

/// The directory of the built workloads, which is where they expect to be run.
pub fn directory() -> &'static Path {
    &DIRECTORY
}

/// The directory of the workloads for aarch64.
pub fn aarch64() -> &'static Path {
    &AARCH64
}

/// The directory of the workloads for aarch64 that sign their return addresses.
pub fn aarch64_protected() -> &'static Path {
    &PROTECTED
}

/// A built workload, such as `plain`.
pub fn path(name: &str) -> PathBuf {
    directory().join(name)
}

/// Whether the tools for a case were installed. If not, the test is reported as skipped.
#[must_use]
pub fn is_built(case: &str) -> bool {
    is_built_in(directory(), case)
}

#[must_use]
pub fn is_built_in(directory: &Path, case: &str) -> bool {
    let left_out = fs::read_to_string(directory.join(LEFT_OUT)).unwrap();
    let mut tools = left_out.lines().filter_map(|line| line.split_once('\t'));
    let missing = tools.find(|(_, cases)| cases.split(' ').any(|name| name == case));
    if let Some((tool, _)) = missing {
        skip(format_args!("the case {case} needs {tool}; run scripts/test"));
    }
    missing.is_none()
}

fn build_for_aarch64(protection: &str) -> PathBuf {
    build(&format!("workloads-aarch64-{protection}"), |directory| {
        Command::new(source("../scripts/cross"))
            .args([&source(SCRIPT), directory, &arm64_root()])
            .arg(format!("-mbranch-protection={protection}"))
            .output()
    })
}

fn build(name: &str, run_script: impl FnOnce(&Path) -> io::Result<Output>) -> PathBuf {
    let (directory, _lock) = locked_directory(name);
    let (stamp, wanted) = (directory.join("sources.hash"), hash_sources());
    let is_whole = fs::read(directory.join(LEFT_OUT)).is_ok_and(|list| list.is_empty());
    if is_whole && fs::read_to_string(&stamp).is_ok_and(|hash| hash == wanted) {
        return directory;
    }
    fs::remove_dir_all(&directory).unwrap();
    let output = run_script(&directory).unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "the workloads don't build:\n{errors}");
    fs::write(stamp, wanted).unwrap();
    directory
}

fn hash_sources() -> String {
    let folders = ["src", "src/x86_64", "src/aarch64"].map(|name| source("workloads").join(name));
    let entries = folders.iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let paths = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    let mut paths: Vec<_> = paths.chain([source(SCRIPT)]).collect();
    paths.sort();
    let mut hasher = DefaultHasher::new();
    for path in paths {
        (fs::read(&path).unwrap(), path).hash(&mut hasher);
    }
    hasher.finish().to_string()
}

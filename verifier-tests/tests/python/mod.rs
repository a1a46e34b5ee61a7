//! Python's frames: in every version, in every mode, and in a corrupt heap.

mod builds;
mod guests;
mod modes;
mod oracle;
mod scenes;

use std::path::PathBuf;
use std::sync::LazyLock;

use ehbpf_verifier_tests::machine::{profile_dir, skip};

use crate::recording::recorded::Recorded;
use crate::recording::recorder::{Recorder, build, installed};

const DEBIAN: &str = "/usr/bin/python3";
/// The oldest and the newest version, which `scripts/test` installs.
const NEEDED: [&str; 2] = ["3.9", "3.15"];
const PROBE: &str = "-e uprobe:libc:getppid";

static PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| build("python", None));

fn recorder() -> Option<Recorder> {
    Recorder::with(&PROGRAMS)
}

/// Returns Debian's Python, and each that is installed in `target/pythons`.
fn pythons() -> Vec<String> {
    let directory = profile_dir().with_file_name("pythons");
    for version in NEEDED.iter().filter(|version| !directory.join(version).exists()) {
        skip(format_args!("Python {version} is missing; install micromamba, and run scripts/test"));
    }
    installed(&directory, "bin/python3", DEBIAN)
}

/// Counts the stacks at a command's calls of `getppid`.
fn trace(recorder: &Recorder, arguments: &str) -> Recorded {
    recorder.read(recorder.run(&format!("$TRACE {PROBE} {arguments}")), 0)
}

/// Returns a stack's mark, if it has one, and the bare names of its Python frames.
fn python_part(stack: &str) -> String {
    let bare = |frame| str::strip_suffix(frame, "_[p]")?.split(" (").next()?.rsplit('.').next();
    let kept = stack
        .split(';')
        .filter_map(|it| if it.starts_with("[incomplete") { Some(it) } else { bare(it) });
    Vec::from_iter(kept).join(";")
}

fn count(recorded: &Recorded, part: &str) -> u64 {
    recorded.count(|stack| python_part(stack) == part)
}

/// Checks that there are just these stacks, by their [`python_part`]s.
#[track_caller]
fn assert_only(recorded: &Recorded, expected: &[(&str, u64)]) {
    let found = Vec::from_iter(expected.iter().map(|&(part, _)| (part, count(recorded, part))));
    let total: u64 = expected.iter().map(|(_, count)| count).sum();
    let is_right = found == expected && recorded.count(|_| true) == total;
    assert!(is_right, "{expected:?}: {:#?}\n{}", recorded.stacks, recorded.stderr);
}

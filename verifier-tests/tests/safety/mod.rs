//! Hostile targets, and resources that run out. The tests of SIGKILL are in `tracing/kills.rs`.

mod namesakes;
mod roots;
mod shortages;
mod stacks;
mod stalls;

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::recording::recorder::{Recorder, build};

static PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| build("safety", None));

/// What `plain` spends its time in.
const PLAIN: &str = ";main;outer;inner;burn;spin ";

fn recorder() -> Option<Recorder> {
    Recorder::with(&PROGRAMS).map(Recorder::trusted)
}

/// Returns the path at which, according to a message, the recording was kept.
#[track_caller]
fn kept_in(stderr: &str) -> &str {
    let (_, rest) = stderr.split_once(" kept in ").unwrap_or_else(|| panic!("{stderr}"));
    rest.split_once(", for `ehbpf report`").unwrap().0
}

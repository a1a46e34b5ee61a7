//! Targets that mislead, and a machine that fails us. `tracing/kills.rs` has SIGKILL.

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

/// Where a message says that a recording is kept.
#[track_caller]
fn kept_in(said: &str) -> &str {
    let (_, rest) = said.split_once(" kept in ").unwrap_or_else(|| panic!("{said}"));
    rest.split_once(", for `ehbpf report`").unwrap().0
}

//! Totals that add up: short threads, blocked threads, slow walks, and how a recording ends.

mod blocked;
mod cpu_time;
mod guests;
mod interrupts;
mod slow_tables;
mod stacks;

use std::io::{BufRead, BufReader};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::Child;
use std::sync::LazyLock;

use crate::recording::recorded::Recorded;
use crate::recording::recorder::{Recorder, build};

static PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| build("totals", None));

fn recorder() -> Option<Recorder> {
    Recorder::with(&PROGRAMS)
}

fn weighted(recorder: &Recorder, script: &str) -> Recorded {
    recorder.read_as(recorder.run(script), 0, Recorded::weighted)
}

/// Returns the total count of the stacks that contain this function.
fn through(recorded: &Recorded, function: &str) -> u64 {
    recorded.count(|stack| stack.split(';').any(|frame| frame == function))
}

#[track_caller]
fn assert_through(recorded: &Recorded, function: &str, expected: RangeInclusive<u64>) {
    let found = through(recorded, function);
    assert!(
        expected.contains(&found),
        "{found} in {function}, not {expected:?}\n{}",
        recorded.stderr
    );
}

/// A program that has printed `ready`. It is killed when this is dropped.
struct Running {
    child: Child,
    /// The lines that it printed before `ready`.
    stdout: Vec<String>,
}

impl Running {
    fn start(recorder: &Recorder, command: &str) -> Self {
        let mut child = recorder.shell(&format!("exec {command}")).spawn().unwrap();
        let lines = BufReader::new(child.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let stdout = lines.take_while(|line| line != "ready").collect();
        Self { child, stdout }
    }

    fn pid(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

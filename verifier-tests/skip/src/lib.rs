//! Reports a skipped test, for the tests of every crate.

use std::fmt::Display;
use std::io::{self, Write};
use std::{env, thread};

/// Prints that the current test can't run, and why.
///
/// # Panics
/// Panics if `CI` is `true`, since every test must run there.
pub fn skip(reason: impl Display) {
    let in_ci = env::var("CI").is_ok_and(|ci| ci == "true");
    assert!(!in_ci, "this test can't run: {reason}");
    let thread = thread::current();
    // The test harness would capture `eprintln!`, and hide it when the test passes.
    let _ = writeln!(io::stderr(), "\nSKIPPED {}: {reason}", thread.name().unwrap_or("a test"));
}

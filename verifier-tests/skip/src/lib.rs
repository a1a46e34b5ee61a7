//! How a test of any crate says that it can't run.

use std::fmt::Display;
use std::io::{self, Write};
use std::{env, thread};

/// Says loudly that a test can't run.
///
/// # Panics
/// When `CI` is `true`: there, every test must run.
pub fn skip(reason: impl Display) {
    let in_ci = env::var("CI").is_ok_and(|ci| ci == "true");
    assert!(!in_ci, "this test can't run: {reason}");
    let thread = thread::current();
    // Unlike `eprintln!`, this is not captured.
    let _ = writeln!(io::stderr(), "\nSKIPPED {}: {reason}", thread.name().unwrap_or("a test"));
}

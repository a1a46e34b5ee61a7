//! Measures the CPU time and peak memory of a command, with GNU time.
//!
//! A child's peak RSS starts at its parent's, so the parent must be a small program and not this
//! one.

use std::ffi::OsStr;
use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

#[derive(Clone, Copy)]
pub struct Cost {
    pub seconds: f64,
    pub mebibytes: f64,
}

/// Runs a command and returns its cost, or `None` if it is still running after `limit` seconds.
pub fn measure(
    command: &[&OsStr],
    input: &Path,
    output: &Path,
    limit: u32,
) -> Result<Option<Cost>> {
    const TIMED_OUT: i32 = 124;
    let run = Command::new("/usr/bin/time")
        .args(["-f", "%U %S %M", "timeout", &limit.to_string()])
        .args(command)
        .env_remove("DEBUGINFOD_URLS")
        .stdin(File::open(input)?)
        .stdout(File::create(output)?)
        .stderr(Stdio::piped())
        .output()
        .context("cannot run /usr/bin/time")?;
    if run.status.code() == Some(TIMED_OUT) {
        return Ok(None);
    }
    let report = String::from_utf8_lossy(&run.stderr);
    ensure!(run.status.success(), "{command:?} failed: {report}");
    let figures = report.lines().last().unwrap_or_default().split(' ');
    let figures = figures.map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    ensure!(figures.len() == 3, "GNU time said: {report}");
    Ok(Some(Cost { seconds: figures[0] + figures[1], mebibytes: figures[2] / 1024.0 }))
}

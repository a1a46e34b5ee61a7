//! Checks that do what a recording does, to no process but our own.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow};

use super::{Args, CheckResult, Problem, problem};
use crate::host::kernel;
use crate::maps::{self, perf_events};
use crate::probe::tracefs::{KPROBES, Tracefs, UPROBES};

const SHELL: &str = "/bin/sh";
/// This loop ends by itself if we are killed, and spends no time starting other programs.
const BUSY_LOOP: &str = "while kill -0 $PPID; do :; done";
/// The trial's arguments. The rate is low enough for an emulated CPU, and the duration long enough
/// for a loaded one.
const RECORD: &str = "record --no-cache --no-symbols -F 99 -d 500ms -o /dev/null --format folded";

pub fn read_kernel_memory() -> Result<()> {
    let any_file = File::open("/").context("can't open /")?;
    maps::introspect(&kernel::layout()?, any_file.as_fd()).map(drop)
}

pub fn bpf(_: &Args) -> CheckResult {
    read_kernel_memory()?;
    Ok("loaded a program, and ran it".into())
}

pub fn perf_events(_: &Args) -> CheckResult {
    let rings = perf_events::open_rings(|bytes| bytes / 2)?;
    Ok(format!("opened an event and its ring on each CPU, {} in all", rings.len()))
}

pub fn tracefs(_: &Args) -> CheckResult {
    Tracefs::open()?.id("sched/sched_switch")?;
    Ok("looked up a tracepoint".into())
}

pub fn uprobes(_: &Args) -> CheckResult {
    Tracefs::open()?.require(UPROBES)?;
    Ok("opened uprobe_events for writing".into())
}

pub fn kprobes(_: &Args) -> CheckResult {
    Tracefs::open()?.require(KPROBES)?;
    Ok("opened kprobe_events for writing".into())
}

/// Runs a real recording in a child process, which exercises every program, the hooks, the clock
/// and a stack walk.
pub fn recording(_: &Args) -> CheckResult {
    if !std::path::Path::new(SHELL).exists() {
        return Err(Problem::Unknown(format!("there is no {SHELL} to record")));
    }
    let output = Command::new("/proc/self/exe")
        .args(RECORD.split(' '))
        .args(["--stats", "-", "--", SHELL, "-c", BUSY_LOOP])
        .stdin(Stdio::null())
        .output()
        .map_err(|error| anyhow!("can't start ehbpf: {error}; check that it is executable"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    let stats: serde_json::Value = serde_json::from_slice(&output.stdout).map_err(|_| {
        let error = said.lines().find_map(|line| line.strip_prefix("ehbpf: error: "));
        error.map_or_else(|| anyhow!("it ended with {}", output.status), |error| anyhow!("{error}"))
    })?;
    let [samples, whole] = ["samples", "complete"].map(|name| stats[name].as_u64().unwrap_or(0));
    let figures = format!("{whole} of {samples} stacks of {SHELL} were whole");
    match (samples, whole) {
        (0, _) => Err(Problem::Unknown(format!("{SHELL} got too little CPU time for a sample"))),
        (_, 0) => Err(problem(figures, format!("`ehbpf record -- {SHELL} -c ...` says why"))),
        _ => Ok(figures),
    }
}

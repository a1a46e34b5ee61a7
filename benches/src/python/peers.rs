//! The cost of profiling a running Python program, beside py-spy's.

use std::ffi::OsStr;
use std::fmt::Write;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::Args;
use crate::cost;
use crate::recording::Stats;
use crate::series::Series;

const SECONDS: &str = "10";
/// py-spy's own rate, and ours.
const RATES: [&str; 2] = ["100", "999"];
const PROFILERS: [&str; 3] = ["ehbpf", "`py-spy --native`", "`py-spy --nonblocking`"];

#[derive(Clone, Default)]
struct Costs {
    slowdown: Series,
    seconds: Series,
    bpf_seconds: Series,
}

pub fn table(args: &Args, bin: &Path, directory: &Path) -> Result<String> {
    let mut text =
        "| profiler | Hz | target's slowdown, % | profiler's CPU time, s | BPF time, s | \
        ehbpf's two times, as a ratio to this |\n|---|--:|--:|--:|--:|--:|\n"
            .to_owned();
    let ehbpf = crate::ehbpf()?.canonicalize()?;
    let (spy, at) = (bin.join("py-spy"), |name: &str| directory.join(name).display().to_string());
    let ours = ["--as-root", "--cache-dir", &at("cache"), "--stats", &at("stats.json"), "-F"];
    // The first run fills the cache of artifacts.
    profile(bin, directory, Some((&ehbpf, &[&ours[..], &["99", "-d", "1"]].concat())))?;
    for rate in RATES {
        let mut rows = vec![Costs::default(); PROFILERS.len()];
        let options = [&ours[..], &["--native", "-r"], &["--nonblocking", "-r"]];
        for _ in 0..args.rounds {
            let (alone, _) = profile(bin, directory, None)?;
            for ((row, options), program) in rows.iter_mut().zip(options).zip([&ehbpf, &spy, &spy])
            {
                let options = [options, &[rate, "-d", SECONDS]].concat();
                let (speed, seconds) = profile(bin, directory, Some((program, &options)))?;
                row.slowdown.0.push(alone / speed - 1.0);
                row.seconds.0.push(seconds);
            }
            let nanoseconds = Stats::read(directory)?.get("run_time/ehbpf_entry/nanoseconds")?;
            rows[0].bpf_seconds.0.push(nanoseconds as f64 / 1e9);
        }
        let sum = rows[0].seconds.0.iter().zip(&rows[0].bpf_seconds.0).map(|(own, bpf)| own + bpf);
        let sum = Series(sum.collect());
        for (name, row) in PROFILERS.iter().zip(&rows) {
            let ratio = if row.bpf_seconds.0.is_empty() {
                sum.over(&row.seconds)
            } else {
                Series::default()
            };
            let cells = [
                row.slowdown.show(100.0, 0),
                row.seconds.show(1.0, 2),
                row.bpf_seconds.show(1.0, 2),
            ];
            writeln!(text, "| {name} | {rate} | {} | {} |", cells.join(" | "), ratio.show(1.0, 2))?;
        }
    }
    Ok(text)
}

/// Runs the target while a profiler with these options writes a flame graph of it. Returns the target's
/// turns a second, and the profiler's CPU time.
fn profile(bin: &Path, directory: &Path, profiler: Option<(&Path, &[&str])>) -> Result<(f64, f64)> {
    let mut target = Command::new(bin.join("python"));
    target.args(["jobs.py", "steady", SECONDS]).current_dir(directory).stdin(Stdio::piped());
    let mut target = target.stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(target.stdout.take().context("no output")?).lines();
    lines.next().context("the target didn't start")??;
    let mut seconds = 0.0;
    if let Some((program, options)) = profiler {
        let (pid, graph) = (target.id().to_string(), directory.join("graph.svg"));
        let mut command =
            vec![program.as_os_str(), "record".as_ref(), "-o".as_ref(), graph.as_os_str()];
        command.extend(["-p", &pid].into_iter().chain(options.iter().copied()).map(OsStr::new));
        let cost = cost::measure(&command, "/dev/null".as_ref(), &directory.join("output"), 600)?;
        seconds = cost.context("the profiler didn't end")?.seconds;
    }
    let speed = lines.next().context("the target failed")??.parse()?;
    // `wait` closes the target's input, which ends it.
    target.wait()?;
    Ok((speed, seconds))
}

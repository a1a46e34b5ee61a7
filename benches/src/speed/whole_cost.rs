//! Measures the total cost of profiling cc1, compared with `perf record` and `perf script`.

use std::fmt::Write;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Args, FREQUENCY};
use crate::recording::Stats;
use crate::series::Series;

const TARGET_SECONDS: f64 = 10.0;
const TICKS_PER_SECOND: f64 = 100.0;
const PROFILERS: [&str; 3] = ["ehbpf", "perf, `dwarf`", "perf, `fp`"];

#[derive(Clone, Default)]
struct ProfilerResults {
    slowdown: Series,
    seconds: Series,
    bytes: Series,
    peak_bytes: Series,
}

/// The CPU time of a process and the children that it waited for, and the process's own peak
/// memory.
struct ProcessCost {
    seconds: f64,
    peak_bytes: f64,
}

pub fn table(args: &Args, cc1: &[String], directory: &Path) -> Result<String> {
    let once = run(Command::new(&cc1[0]).args(&cc1[1..]), directory)?.seconds;
    let script =
        vec![cc1.join(" "); (TARGET_SECONDS / once).round().max(1.0) as usize].join(" && ");
    let target = ["/usr/bin/time", "-f", "%U %S", "-o", "target.time", "sh", "-c", &script];
    let target_seconds = || -> Result<f64> {
        let times = fs::read_to_string(directory.join("target.time"))?;
        Ok(times.split_whitespace().map(str::parse::<f64>).sum::<Result<_, _>>()?)
    };
    let frequency = FREQUENCY.to_string();

    let mut rows = vec![ProfilerResults::default(); PROFILERS.len()];
    for _ in 0..args.rounds {
        run(Command::new(target[0]).args(&target[1..]), directory)?;
        let alone = target_seconds()?;
        let mut add = |row: usize, usages: &[ProcessCost], bytes: u64| -> Result<()> {
            let (row, target): (&mut ProfilerResults, _) = (&mut rows[row], target_seconds()?);
            row.slowdown.0.push(target / alone - 1.0);
            row.seconds.0.push(usages.iter().map(|usage| usage.seconds).sum::<f64>() - target);
            row.bytes.0.push(bytes as f64);
            row.peak_bytes.0.push(usages.iter().map(|usage| usage.peak_bytes).fold(0.0, f64::max));
            Ok(())
        };

        let mut ehbpf = super::record(&args.engines[0], FREQUENCY, directory)?;
        let usage = run(ehbpf.args(["-o", "cc1.svg", "--"]).args(target), directory)?;
        add(0, &[usage], Stats::read(directory)?.get("bytes_from_kernel")?)?;
        for (row, mode) in [(1, "dwarf"), (2, "fp")] {
            let record = [
                "record",
                "-q",
                "-N",
                "-e",
                "cpu-clock",
                "-F",
                &frequency,
                "--call-graph",
                mode,
                "--",
            ];
            let recording = run(Command::new("perf").args(record).args(target), directory)?;
            let scripting = run(Command::new("perf").args(["script", "--no-inline"]), directory)?;
            add(row, &[recording, scripting], fs::metadata(directory.join("perf.data"))?.len())?;
        }
    }

    let mut text = "| profiler | target's slowdown, % | profiler's CPU time, s | to `dwarf` | MB from the kernel | to `dwarf` | peak memory, MB |\n\
        |---|--:|--:|--:|--:|--:|--:|\n".to_owned();
    for (name, row) in PROFILERS.iter().zip(&rows) {
        let cells = [
            row.slowdown.show(100.0, 1),
            row.seconds.show(1.0, 2),
            format!("{:.3}", row.seconds.over(&rows[1].seconds).median()),
            row.bytes.show(1e-6, 1),
            format!("{:.3}", row.bytes.over(&rows[1].bytes).median()),
            row.peak_bytes.show(1e-6, 0),
        ];
        writeln!(text, "| {name} | {} |", cells.join(" | "))?;
    }
    Ok(text)
}

/// Runs a command and polls its peak memory. `wait4` would report the peak of the whole process
/// tree, which is cc1's.
fn run(command: &mut Command, directory: &Path) -> Result<ProcessCost> {
    let before = children_seconds()?;
    command.current_dir(directory).env_remove("DEBUGINFOD_URLS");
    command.stdout(File::create(directory.join("output"))?).stderr(Stdio::null());
    let mut child = command.spawn().with_context(|| format!("cannot run {command:?}"))?;
    let mut peak_bytes = 0.0;
    let status = loop {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let peak = status.lines().find_map(|line| {
            line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse::<f64>().ok()
        });
        peak_bytes = peak.map_or(peak_bytes, |kibibytes| kibibytes * 1024.0);
        match child.try_wait()? {
            Some(status) => break status,
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    };
    ensure!(status.success(), "{command:?} failed");
    Ok(ProcessCost { seconds: children_seconds()? - before, peak_bytes })
}

fn children_seconds() -> Result<f64> {
    let stat = fs::read_to_string("/proc/self/stat")?;
    // `cutime` and `cstime` are the 14th and 15th fields after the name.
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(13).take(2);
    Ok(fields.map(str::parse::<f64>).sum::<Result<f64, _>>()? / TICKS_PER_SECOND)
}

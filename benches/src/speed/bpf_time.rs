//! Measures BPF time per sample with the kernel's run-time statistics, and compares it with a
//! frame-pointer profiler's.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::call_tree::{self, TreeShape};
use super::frame_pointer::{self, MAX_FRAMES};
use super::{Args, FREQUENCY, programs};
use crate::recording::{Stats, output};
use crate::series::Series;

/// The agent's frequency. The caches are coldest at this rate.
const LOW_FREQUENCY: u64 = 19;
/// At that rate a program is run this many times, so that it gets a few hundred samples.
const LOW_FREQUENCY_RUNS: u32 = 3;
const CHURNED_BYTES: u32 = 4 << 20;
const MANY_STACKS: u64 = 2000;

/// One workload's results, in nanoseconds per sample.
pub struct WorkloadResults {
    pub name: String,
    pub frequency: u64,
    command: Vec<String>,
    /// The synthetic workload's shape, against which its stacks are checked.
    shape: Option<TreeShape>,
    has_frame_pointers: bool,
    pub depth: u32,
    /// The share of stacks that were whole, or that reached the limit on depth.
    walked: Series,
    pub frame_pointers: Series,
    /// One series for each engine.
    pub ours: Vec<Series>,
}

pub fn measure(args: &Args, directory: &Path) -> Result<Vec<WorkloadResults>> {
    let row = |name: &str, frequency, command| WorkloadResults {
        name: name.to_owned(),
        frequency,
        command,
        shape: None,
        has_frame_pointers: true,
        depth: 0,
        walked: Series::default(),
        frame_pointers: Series::default(),
        ours: vec![Series::default(); if frequency == FREQUENCY { args.engines.len() } else { 1 }],
    };
    let mut rows = Vec::new();
    for (frequency, runs) in [(FREQUENCY, 1), (LOW_FREQUENCY, LOW_FREQUENCY_RUNS)] {
        let real = |(name, command)| row(name, frequency, programs::repeated(command, runs));
        rows.extend(programs::WITH_FRAME_POINTERS.map(real));
    }
    for (name, command) in programs::WITHOUT_FRAME_POINTERS {
        let command = programs::repeated(command, 1);
        rows.push(WorkloadResults { has_frame_pointers: false, ..row(name, FREQUENCY, command) });
    }
    let tree = call_tree::build(directory)?;
    for depth in [25, 100] {
        let shape = TreeShape { stacks: MANY_STACKS, depth, churned_bytes: CHURNED_BYTES };
        let command = shape.command(&tree, args.seconds);
        rows.push(WorkloadResults { shape: Some(shape), ..row("synthetic", FREQUENCY, command) });
    }
    rows.retain(|row| {
        args.wants(&row.name) || args.wants(&format!("{}/{}", row.name, row.frequency))
    });

    let _statistics = ehbpf::host::sys::bpf::enable_run_time_statistics()
        .context("can't time BPF programs; run as root")?;
    // The first run of each program fills the cache of artifacts.
    for row in rows.iter_mut().filter(|row| row.frequency == FREQUENCY || !args.only.is_empty()) {
        row.record(&args.engines[0], directory)?;
    }
    for _ in 0..args.rounds {
        rows.iter_mut().try_for_each(|row| row.take_round(args, directory))?;
    }
    Ok(rows)
}

impl WorkloadResults {
    fn take_round(&mut self, args: &Args, directory: &Path) -> Result<()> {
        for index in 0..self.ours.len() {
            let nanoseconds = self.record(&args.engines[index], directory)?;
            self.ours[index].0.push(nanoseconds);
        }
        if self.has_frame_pointers {
            let time = frame_pointer::time_per_sample(&self.command, self.frequency, directory)?;
            self.frame_pointers.0.push(time);
        }
        Ok(())
    }

    fn record(&mut self, engine: &str, directory: &Path) -> Result<f64> {
        let mut ehbpf = super::record(engine, self.frequency, directory)?;
        ehbpf.args(["--max-depth", &MAX_FRAMES.to_string(), "-o", "stacks.folded", "--"]);
        output(ehbpf.args(&self.command))?;
        if let Some(shape) = self.shape {
            shape.check(&std::fs::read_to_string(directory.join("stacks.folded"))?)?;
        }
        let stats = Stats::read(directory)?;
        let samples = stats.get("samples")?;
        let walked = stats.get("complete")? + stats.get("incomplete/too-deep").unwrap_or(0);
        let name = &self.name;
        self.walked.0.push(walked as f64 / samples as f64);
        // A few hundred samples teach ehbpf too little of a JIT's code for all of them to be whole.
        let least = if self.frequency == FREQUENCY { 95 } else { 75 };
        ensure!(
            walked * 100 >= samples * least,
            "{name}: too few were whole: {}",
            stats.incomplete()
        );
        self.depth = (stats.get("frames")? as f64 / samples as f64).round() as u32;
        // The entry program's time includes everything that it tail-calls, and its runs in other
        // processes.
        let walks = samples - stats.get("cpu_time/skipped")?;
        Ok(stats.get("run_time/ehbpf_entry/nanoseconds")? as f64 / walks as f64)
    }
}

pub fn table(args: &Args, rows: &[WorkloadResults]) -> Result<String> {
    let mut text = "| workload | Hz | frames | unwound, % | frame pointers, µs |".to_owned();
    args.engines.iter().try_for_each(|engine| write!(text, " `{engine}`, µs |"))?;
    writeln!(text, " `{}` to frame pointers |", args.engines[0])?;
    writeln!(text, "|---|{}", "--:|".repeat(args.engines.len() + 5))?;
    let none = Series::default();
    for row in rows {
        write!(text, "| {} | {} | {} |", row.name, row.frequency, row.depth)?;
        write!(text, " {:.1} |", 100.0 * row.walked.median())?;
        let ours = (0..args.engines.len()).map(|index| row.ours.get(index).unwrap_or(&none));
        let mut times = [&row.frame_pointers].into_iter().chain(ours);
        times.try_for_each(|time| write!(text, " {} |", time.show(1e-3, 1)))?;
        writeln!(text, " {} |", row.ours[0].over(&row.frame_pointers).show(1.0, 2))?;
    }
    Ok(text)
}

//! Measures BPF time per sample with the kernel's run-time statistics, and compares it with a
//! frame-pointer profiler's.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::call_tree::{CallTree, TreeShape};
use super::series::Series;
use super::{Args, FREQUENCY, frame_pointer};
use crate::recording::{Stats, output};

const CHURNED_BYTES: u32 = 4 << 20;
const MANY_STACKS: u64 = 2000;
/// The most frames that `bpf_get_stackid` returns.
const HELPER_DEPTH: u32 = 127;

/// One workload's results, in nanoseconds per sample.
pub struct WorkloadResults {
    pub name: String,
    workload: Workload,
    pub depth: u32,
    pub frame_pointers: Series,
    /// One series for each engine.
    pub ours: Vec<Series>,
    /// The first engine's results on the same workload, built without frame pointers.
    pub without_frame_pointers: Series,
}

enum Workload {
    Tree(TreeShape),
    Program(Vec<String>),
}

pub fn measure(
    args: &Args,
    programs: Vec<(String, Vec<String>)>,
    directory: &Path,
) -> Result<Vec<WorkloadResults>> {
    let tree = CallTree::build(directory)?;
    let mut workloads = Vec::new();
    for (name, stacks, churned_bytes) in
        [("one stack", 1, 0), ("2,000 stacks", MANY_STACKS, CHURNED_BYTES)]
    {
        let tree = |depth| {
            (name.to_owned(), Workload::Tree(TreeShape { stacks, depth, churned_bytes }), depth)
        };
        workloads.extend([10, 25, 100, 1000].map(tree));
    }
    workloads
        .extend(programs.into_iter().map(|(name, command)| (name, Workload::Program(command), 0)));
    workloads.retain(|(name, _, depth)| args.wants(name) || args.wants(&format!("{name}/{depth}")));
    let row = |(name, workload, depth)| WorkloadResults {
        name,
        workload,
        depth,
        frame_pointers: Series::default(),
        ours: vec![Series::default(); args.engines.len()],
        without_frame_pointers: Series::default(),
    };
    let mut rows: Vec<WorkloadResults> = workloads.into_iter().map(row).collect();

    let _statistics = ehbpf::host::sys::bpf::enable_run_time_statistics()
        .context("can't time BPF programs; run as root")?;
    for _ in 0..args.rounds {
        rows.iter_mut().try_for_each(|row| row.take_round(args, &tree, directory))?;
    }
    Ok(rows)
}

impl WorkloadResults {
    fn take_round(&mut self, args: &Args, tree: &CallTree, directory: &Path) -> Result<()> {
        let checked = |shape: TreeShape, program: &Path, engine: &str| {
            let run = record(&shape.command(program, args.seconds), engine, args, directory)?;
            shape.check(&run.folded).map(|()| run.nanoseconds)
        };
        for (engine, series) in args.engines.iter().zip(&mut self.ours) {
            series.0.push(match &self.workload {
                Workload::Tree(shape) => checked(*shape, &tree.with_frame_pointers, engine)?,
                Workload::Program(command) => {
                    let run = record(command, engine, args, directory)?;
                    self.depth = run.mean_depth.round() as u32;
                    run.nanoseconds
                }
            });
        }
        let baseline = match self.workload {
            Workload::Tree(shape) => {
                self.without_frame_pointers.0.push(checked(
                    shape,
                    &tree.without,
                    &args.engines[0],
                )?);
                shape
            }
            Workload::Program(_) => TreeShape {
                stacks: MANY_STACKS,
                depth: self.depth.max(6),
                churned_bytes: CHURNED_BYTES,
            },
        };
        if baseline.depth <= HELPER_DEPTH {
            let command = baseline.command(&tree.with_frame_pointers, args.seconds);
            self.frame_pointers.0.push(frame_pointer::time_per_sample(&command, FREQUENCY)?);
        }
        Ok(())
    }
}

struct Run {
    nanoseconds: f64,
    mean_depth: f64,
    folded: String,
}

fn record(command: &[String], engine: &str, args: &Args, directory: &Path) -> Result<Run> {
    let mut ehbpf = super::record(engine, directory)?;
    let folded =
        output(ehbpf.args(["-d", &args.seconds.to_string(), "-o", "-", "--"]).args(command))?;
    let stats = Stats::read(directory)?;
    let ratio = |part, all| -> Result<f64> { Ok(stats.get(part)? as f64 / stats.get(all)? as f64) };
    ensure!(
        ratio("complete", "samples")? >= 0.995,
        "{command:?}: too few stacks were whole: {}",
        stats.incomplete()
    );
    let walks = stats.get("samples")? - stats.get("cpu_time/skipped")?;
    Ok(Run {
        // The entry program's time includes everything that it tail-calls, and its runs in other
        // processes.
        nanoseconds: stats.get("run_time/ehbpf_entry/nanoseconds")? as f64 / walks as f64,
        mean_depth: ratio("frames", "samples")?,
        folded,
    })
}

pub fn table(args: &Args, rows: &[WorkloadResults]) -> Result<String> {
    let mut text = "| workload | frames | frame pointers, µs |".to_owned();
    args.engines.iter().try_for_each(|engine| write!(text, " `{engine}`, µs |"))?;
    writeln!(
        text,
        " `{0}` to frame pointers | the same, ours built without them |",
        args.engines[0]
    )?;
    writeln!(text, "|---|{}", "--:|".repeat(args.engines.len() + 4))?;
    for row in rows {
        write!(text, "| {} | {} |", row.name, row.depth)?;
        [&row.frame_pointers]
            .into_iter()
            .chain(&row.ours)
            .try_for_each(|time| write!(text, " {} |", time.show(1e-3, 1)))?;
        let ratio = |ours: &Series| ours.over(&row.frame_pointers).show(1.0, 2);
        writeln!(text, " {} | {} |", ratio(&row.ours[0]), ratio(&row.without_frame_pointers))?;
    }
    Ok(text)
}

//! Measures what a uprobe hit costs its target, compared with an empty probe and with the
//! frame-pointer helper.

use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ehbpf::host::sys::memory::SharedMemory;
use ehbpf::host::sys::trace_event::TaskScope;
use ehbpf::maps::Specs;
use ehbpf::maps::create_map;
use ehbpf::probe::{Arguments, Armed, TargetFiles, resolve};
use ehbpf_ir::{MapDef, Module, ProgramType};

use super::call_tree::{self, TreeShape};
use super::frame_pointer::{self, Loaded};
use crate::recording::{Stats, output};
use crate::series::Series;

/// The cost of a probe's hit
#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 5)]
    rounds: u32,
    /// The CPU time of each run
    #[arg(long, default_value_t = 0.5)]
    seconds: f64,
}

/// Costs in nanoseconds per hit.
#[derive(Default)]
struct HitCost {
    /// The target's CPU time for one call, including the trap.
    whole: Series,
    bpf: Series,
}

impl HitCost {
    fn add(&mut self, args: &Args, bpf_nanoseconds: u64, hits: u64) {
        self.whole.0.push(args.seconds * 1e9 / hits as f64);
        self.bpf.0.push(bpf_nanoseconds as f64 / hits as f64);
    }
}

pub fn run(args: &Args) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let program = call_tree::build(directory.path())?;
    let _statistics = ehbpf::host::sys::bpf::enable_run_time_statistics()
        .context("can't time BPF programs; run as root")?;
    println!(
        "| stacks | frames | empty probe, ns | frame pointers, ns | ehbpf, ns | ehbpf to frame pointers | the same, BPF time alone |"
    );
    println!("|{}", "--:|".repeat(7));
    for (stacks, depth) in [(1, 10), (1, 25), (1, 100), (2000, 25), (2000, 100)] {
        // With one byte to churn, the leaf returns at once.
        let shape = TreeShape { stacks, depth, churned_bytes: 1 };
        let command = shape.command(&program, args.seconds);
        let [mut empty, mut helper, mut ours] = [(); 3].map(|()| HitCost::default());
        for _ in 0..args.rounds {
            for (cost, module) in [
                (&mut empty, empty_probe()),
                (&mut helper, frame_pointer::profiler(ProgramType::Kprobe)),
            ] {
                let (nanoseconds, hits) = probe_with(&module, &program, &command)?;
                cost.add(args, nanoseconds, hits);
            }
            let (nanoseconds, hits) = trace(shape, &command, directory.path())?;
            ours.add(args, nanoseconds, hits);
        }
        let [empty, helper_whole, ours_whole] =
            [&empty, &helper, &ours].map(|cost| cost.whole.show(1.0, 0));
        let whole = ours.whole.over(&helper.whole).show(1.0, 2);
        let bpf = ours.bpf.over(&helper.bpf).show(1.0, 2);
        println!(
            "| {stacks} | {depth} | {empty} | {helper_whole} | {ours_whole} | {whole} | {bpf} |"
        );
    }
    Ok(())
}

fn empty_probe() -> Module {
    let module = Module::new();
    module.program("empty", ProgramType::Kprobe, |b, _| b.ret(0));
    module
}

fn probe(program: &str) -> String {
    format!("uprobe:{program}:leaf")
}

/// Runs the command with this module's program attached to the leaf function. Returns the BPF time
/// and the number of hits.
fn probe_with(module: &Module, program: &Path, command: &[String]) -> Result<(u64, u64)> {
    let loaded = Loaded::new(module)?;
    let probes = [probe(&command[0]).parse().map_err(anyhow::Error::msg)?];
    let resolved = resolve(&probes, &TargetFiles::program(program), &Arguments::None)?;
    let no_specs = create_map(&MapDef::array("specs", 8, 1).with_flags(MapDef::MMAPABLE))?;
    let specs = Specs::new(SharedMemory::map(no_specs.fd().as_fd(), 8)?, 1);
    let mut armed = Armed::new(&resolved.points[0], &specs, loaded.program.as_fd(), 0)?;
    armed.watch(TaskScope::NextCommand)?;
    let info = loaded.run(command)?;
    Ok((info.run_time.as_nanos() as u64, info.runs))
}

fn trace(shape: TreeShape, command: &[String], directory: &Path) -> Result<(u64, u64)> {
    let mut ehbpf = std::process::Command::new(crate::ehbpf()?.canonicalize()?);
    ehbpf.current_dir(directory).env_remove("DEBUGINFOD_URLS");
    ehbpf.args("trace --as-root --cache-dir cache --stats stats.json -o - -e".split(' '));
    shape.check(&output(ehbpf.arg(probe(&command[0])).arg("--").args(command))?)?;
    let stats = Stats::read(directory)?;
    let hits = stats.get("run_time/ehbpf_on_probe/runs")?;
    ensure!(
        stats.get("complete")? == hits,
        "some hits had incomplete stacks: {}",
        stats.incomplete()
    );
    Ok((stats.get("run_time/ehbpf_on_probe/nanoseconds")?, hits))
}

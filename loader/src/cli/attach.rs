//! `ehbpf attach`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::cache::ArtifactArgs;
use super::embed::SizeArgs;
use super::target::TargetArgs;
use crate::embed::follower::Follower;
use crate::embed::pinned_maps::PinnedMaps;
use crate::embed::pins::Pins;
use crate::host::Caller;
use crate::host::Warnings;
use crate::host::kernel;
use crate::host::quantities;
use crate::process::target::Target;
use crate::record::{StopCondition, raise_descriptor_limit};

/// Keep the maps of `ehbpf embed`'s object filled, so that your own BPF program gets true stacks
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo ehbpf attach --pin /sys/fs/bpf/ehbpf -p 1234         a running process, until it exits
  sudo ehbpf attach --pin /sys/fs/bpf/ehbpf --exe ./server  each process that runs this file")]
pub struct Args {
    /// Pin the maps in this directory, on a BPF file system
    #[arg(long, value_name = "DIR")]
    pin: PathBuf,

    /// Load this program's or library's tables now, before the target uses it; may be repeated
    #[arg(long, value_name = "FILE")]
    preload: Vec<PathBuf>,

    /// Stop after this long: 30, 30s, 500ms, 2m
    #[arg(short, long, value_parser = quantities::duration)]
    duration: Option<Duration>,

    /// Under sudo, run the command as root
    #[arg(long)]
    as_root: bool,

    #[command(flatten)]
    sizes: SizeArgs,

    #[command(flatten)]
    target: TargetArgs,

    #[command(flatten)]
    artifacts: ArtifactArgs,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    args.target.exit(attach(args))
}

fn attach(args: &Args) -> Result<ExitCode> {
    let config = args.sizes.checked()?.config()?;
    let caller = Caller::from_sudo().filter(|_| !args.as_root);
    let warnings = Warnings::default();
    let cache = args.artifacts.open(caller.as_ref(), &warnings)?;
    let mut target = args.target.find(caller)?;
    kernel::check_requirements()?;
    let descriptor_limit = raise_descriptor_limit();
    // The signal handlers are installed first, so that a signal can't leave pins behind.
    let mut stop_condition = StopCondition::new()?;
    if let Target::Processes(_, processes) = &mut target {
        stop_condition.end_with_processes(std::mem::take(processes));
    }
    let pins = Pins::at(&args.pin)?;
    let mut pinned_maps =
        PinnedMaps::new(Follower::start(target, config, cache, &args.preload, &warnings)?, pins)?;
    let follower = &mut pinned_maps.follower;
    warnings.print();
    if stop_condition.is_over() {
        return Ok(ExitCode::SUCCESS);
    }
    // A write error is ignored, since whoever has closed the pipe may still want the maps.
    let _ = writeln!(std::io::stdout(), "ready");
    if let Some(child) = follower.start_command(descriptor_limit)? {
        stop_condition.end_with_child(child, follower.unwinder().members.clone())?;
    }

    let (started, duration) = (Instant::now(), args.duration.unwrap_or(Duration::MAX));
    while !stop_condition.is_over() {
        match duration.saturating_sub(started.elapsed()) {
            Duration::ZERO => stop_condition.time_is_up(),
            left => _ = follower.turn(stop_condition.descriptors(), left),
        }
        warnings.print();
    }
    stop_condition.stop_command();
    Ok(stop_condition.status().into())
}

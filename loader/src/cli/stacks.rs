//! `ehbpf stacks`.

use std::process::ExitCode;

use anyhow::Result;

use super::profiling::{self, ProfilingArgs};
use crate::record::SampleSource;

const DELAY_HELP: &str = "Take the stacks after this long: 30, 30s, 500ms, 2m. Unless given, at once, or after 1s for a command";
const OUTPUT_HELP: &str = "Write this file in place of the listing, with each thread counting 1; \
    may be repeated. `-` is folded text on standard output";

/// Show every thread's stack as it is now, without stopping the process
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo ehbpf stacks -p 1234                 why a process hangs: its threads, with equal stacks grouped
  sudo ehbpf stacks --exe postgres -o -     every process that runs this file, as folded text
  sudo ehbpf stacks -d 5 -- ./flaky-test    a command, five seconds after its start")]
#[command(mut_arg("duration", |arg| arg.help(DELAY_HELP)))]
#[command(mut_arg("paths", |arg| arg.help(OUTPUT_HELP).long_help(None)))]
#[command(mut_arg("timeline", |arg| arg.hide(true)))]
pub struct Args {
    #[command(flatten)]
    profiling: ProfilingArgs,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    profiling::run(&args.profiling, SampleSource::Threads)
}

//! The command line: one file a command.

mod agent;
mod attach;
mod binary_file;
mod cache;
mod check;
mod compile;
mod completions;
mod debug_files;
mod doctor;
mod dump;
mod embed;
mod manual;
mod naming;
mod output;
mod probes;
mod profiling;
mod record;
mod report;
mod stacks;
mod symbolize;
mod symbols;
mod target;
mod trace;
mod unwinding;
mod values;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::host::messages::{self, say, warn};
use crate::output::UsageError;

const FAILURE: u8 = 1;
const WRONG_USAGE: u8 = 2;

/// Flame graphs of any native program, unwound inside the kernel with no frame pointers.
#[derive(Parser)]
#[command(name = "ehbpf", version)]
#[command(after_help = "Examples:
  sudo ehbpf record -- make -j8    write flamegraph.svg of a command and all that it starts
  sudo ehbpf record -p 1234 -d 30  the same of a running process, for 30 seconds
  sudo ehbpf stacks -p 1234        what each thread of a process is doing now
  ehbpf report ehbpf.pb.gz         the last recording, as a table of functions
  sudo ehbpf doctor                if it doesn't work: why, and the remedy")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Record(Box<record::Args>),
    Trace(Box<trace::Args>),
    Stacks(Box<stacks::Args>),
    Report(Box<report::Args>),
    Agent(Box<agent::Args>),
    Embed(embed::Args),
    Attach(Box<attach::Args>),
    Compile(compile::Args),
    Dump(dump::Args),
    Check(check::Args),
    Symbolize(symbolize::Args),
    Symbols(symbols::Args),
    Probes(probes::Args),
    Doctor(doctor::Args),
    Completions(completions::Args),
    Manual(manual::Args),
}

/// Returns clap's definition of every command and option.
pub fn definition() -> clap::Command {
    Cli::command()
}

pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Record(args) => record::run(&args),
        Command::Trace(args) => trace::run(&args),
        Command::Stacks(args) => stacks::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Agent(args) => agent::run(&args),
        Command::Embed(args) => embed::run(&args),
        Command::Attach(args) => attach::run(&args),
        Command::Compile(args) => compile::run(&args),
        Command::Dump(args) => dump::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Symbolize(args) => symbolize::run(&args),
        Command::Symbols(args) => symbols::run(&args),
        Command::Probes(args) => probes::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Completions(args) => completions::run(&args),
        Command::Manual(args) => manual::run(&args),
    };
    let status = result.unwrap_or_else(|error| {
        messages::fail(&error);
        ExitCode::from(if error.is::<UsageError>() { WRONG_USAGE } else { FAILURE })
    });
    messages::flush();
    status
}

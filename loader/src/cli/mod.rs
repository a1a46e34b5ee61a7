//! The command line: one file a command.

mod binary_file;
mod check;
mod compile;
mod dump;
mod probes;
mod profiling;
pub mod quantities;
mod record;
mod report;
mod symbolize;
mod symbols;
mod target;
mod trace;
mod unwinding;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::output::{UsageError, terminal_safe};

const FAILURE: u8 = 1;
const WRONG_USAGE: u8 = 2;

/// Flame graphs of any native program, unwound inside the kernel with no frame pointers.
#[derive(Parser)]
#[command(name = "ehbpf", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Record(Box<record::Args>),
    Trace(Box<trace::Args>),
    Report(Box<report::Args>),
    Compile(compile::Args),
    Dump(dump::Args),
    Check(check::Args),
    Symbolize(symbolize::Args),
    Symbols(symbols::Args),
    Probes(probes::Args),
}

pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Record(args) => record::run(&args),
        Command::Trace(args) => trace::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Compile(args) => compile::run(&args),
        Command::Dump(args) => dump::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Symbolize(args) => symbolize::run(&args),
        Command::Symbols(args) => symbols::run(&args),
        Command::Probes(args) => probes::run(&args),
    };
    result.unwrap_or_else(|error| {
        say(format_args!("error: {error:#}"));
        ExitCode::from(if error.is::<UsageError>() { WRONG_USAGE } else { FAILURE })
    })
}

/// Writes to standard error. The text may hold anything, and nobody need be listening.
pub(crate) fn say(message: impl Display) {
    let lines: Vec<String> = message.to_string().lines().map(terminal_safe).collect();
    let _ = writeln!(std::io::stderr(), "ehbpf: {}", lines.join("\n"));
}

pub(crate) fn warn(message: impl Display) {
    say(format_args!("warning: {message}"));
}

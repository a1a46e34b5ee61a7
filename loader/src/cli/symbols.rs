//! `ehbpf symbols`.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use ehbpf_symbolize::{Binary, Records, Symbolizer};

use super::debug_files::DebugFileArgs;
use super::{say, warn};
use crate::host::Caller;
use crate::host::text::with_commas;
use crate::output::{Destination, UsageError};

/// Write a binary's names as a symbfile, which can then stand in for it
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("records").required(true),
    after_help = "Examples:
  ehbpf symbols --ranges ./server -o server.symbfile
  ehbpf report ehbpf.pb.gz --symbfile server.symbfile -o server.svg"
)]
pub struct Args {
    /// Write every function and inlined call, with its lines
    #[arg(long, group = "records")]
    ranges: bool,

    /// Write only the frames at each call instruction
    #[arg(long, group = "records")]
    return_pads: bool,

    /// An executable or a shared library
    binary: PathBuf,

    /// The symbfile; `-` is standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    #[command(flatten)]
    debug_files: DebugFileArgs,

    /// Under sudo, have the output belong to root
    #[arg(long)]
    as_root: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let binary = Binary::open(&args.binary)?;
    let caller = Caller::from_sudo().filter(|_| !args.as_root);
    let output = Destination::prepare(&args.output, caller.as_ref())?;
    ensure!(
        !output.is_stdout() || !std::io::stdout().is_terminal(),
        UsageError("a symbfile is not text: redirect it, or give -o a file".to_owned())
    );
    ensure!(
        args.output.canonicalize().ok() != args.binary.canonicalize().ok().or(Some(PathBuf::new())),
        UsageError("the output would replace the binary".to_owned())
    );
    let (records, noun) = match args.ranges {
        true => (Records::Ranges, "ranges"),
        false => (Records::ReturnPads, "return pads"),
    };
    args.debug_files.warnings().for_each(warn);
    let mut symbolizer = Symbolizer::new(binary, &args.debug_files.options());
    let mut count = None;
    let written = output.write(|writer| {
        count = Some(symbolizer.write_symbfile(records, writer)?);
        Ok(())
    });
    symbolizer.take_warnings().iter().for_each(warn);
    written?;
    match count {
        Some(0) => warn(format_args!(
            "{} has no {noun}: if it is stripped, install its debug file or give --debug-dir",
            args.binary.display()
        )),
        Some(count) if !output.is_stdout() => {
            say(format_args!("wrote {} {noun} to {}", with_commas(count), args.output.display()))
        }
        _ => {}
    }
    Ok(ExitCode::SUCCESS)
}

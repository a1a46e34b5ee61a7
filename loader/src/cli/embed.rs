//! `ehbpf embed`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use ehbpf_compiler::Arch;

use crate::embed::{Files, Sizes};
use crate::host::Caller;
use crate::host::quantities;
use crate::output::{Destination, UsageError, as_caller, create_directory};

/// Write the BPF object and the C header that give your own BPF program true stacks
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ehbpf embed -o build                      ehbpf.bpf.o and ehbpf.h, with the usual sizes
  ehbpf embed -o build --table-memory 128M  with room for a whole machine's tables")]
pub struct Args {
    /// The directory for ehbpf.bpf.o and ehbpf.h
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,

    /// The machine that the object is for, as `uname -m` names it [default: this one]
    #[arg(long, value_parser = architecture)]
    arch: Option<Arch>,

    #[command(flatten)]
    sizes: SizeArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sizes, which must be the same for `embed` and `attach`")]
pub struct SizeArgs {
    /// The kernel memory for all binaries' tables
    #[arg(long, value_name = "SIZE", default_value = "32M", value_parser = quantities::size)]
    table_memory: u64,

    /// Mark deeper stacks as incomplete
    #[arg(long, value_name = "N", default_value_t = Sizes::default().max_depth)]
    max_depth: u32,

    /// How many CPUs get scratch space of their own; any more share it
    #[arg(long, value_name = "N", default_value_t = Sizes::default().cpus)]
    cpus: u32,
}

impl SizeArgs {
    pub fn checked(&self) -> Result<Sizes> {
        let Self { table_memory: table_bytes, max_depth, cpus } = *self;
        let sizes = Sizes { table_bytes, max_depth, cpus };
        sizes.config().map_err(|error| UsageError(error.to_string()))?;
        Ok(sizes)
    }
}

fn architecture(name: &str) -> Result<Arch, String> {
    match name {
        "x86_64" | "x86-64" | "amd64" => Ok(Arch::X86_64),
        "aarch64" | "arm64" => Ok(Arch::Aarch64),
        _ => Err("expected x86_64 or aarch64".to_owned()),
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let Files { object, header } =
        Files::generate_for(args.arch.unwrap_or(Arch::HOST), &args.sizes.checked()?)?;
    let (caller, create) = (Caller::from_sudo(), || create_directory(&args.output, 0o777));
    as_caller(caller.as_ref(), create)
        .with_context(|| format!("can't make the directory {}", args.output.display()))?;
    // Both paths are checked before either is written, since a new object is useless with an old
    // header, and vice versa.
    let prepare = |name| Destination::prepare(&args.output.join(name), caller.as_ref());
    for (file, bytes) in
        [(prepare("ehbpf.bpf.o")?, &object[..]), (prepare("ehbpf.h")?, header.as_bytes())]
    {
        file.write(|out| out.write_all(bytes))?;
    }
    Ok(ExitCode::SUCCESS)
}

#[test]
fn the_usual_sizes_are_the_librarys() {
    use clap::{Args, Command, FromArgMatches};
    let matches = SizeArgs::augment_args(Command::new("embed")).get_matches_from(["embed"]);
    assert_eq!(SizeArgs::from_arg_matches(&matches).unwrap().checked().unwrap(), Sizes::default());
}

//! `ehbpf completions`.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap_complete::{Generator, Shell};

use crate::output::write_whole;

/// Print a script that completes ehbpf's commands and options in a shell
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ehbpf completions bash > ~/.local/share/bash-completion/completions/ehbpf
  ehbpf completions fish > ~/.config/fish/completions/ehbpf.fish
  ehbpf completions zsh > ~/.zfunc/_ehbpf  with ~/.zfunc on $fpath")]
pub struct Args {
    /// The shell
    shell: Shell,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut command = super::definition();
    command.set_bin_name(command.get_name().to_owned());
    command.build();
    write_whole(Path::new("-"), None, |out| args.shell.try_generate(&command, out))?;
    Ok(ExitCode::SUCCESS)
}

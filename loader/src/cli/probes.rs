//! `ehbpf probes`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;

use super::binary_file::DebugArgs;
use super::{say, warn};
use crate::host::text::terminal_safe;
use crate::output::write_whole;
use crate::probe::usdt::{Note, Notes};
use crate::probe::{Probe, TargetFiles};

/// List a binary's USDT probes, a line for each call site
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ehbpf probes /usr/bin/python3
  ehbpf probes --json libstdc++")]
pub struct Args {
    /// An executable, a shared library, or a library's short name
    binary: PathBuf,

    /// Print one JSON object a line
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    debug: DebugArgs,
}

#[derive(serde::Serialize)]
struct Listed<'a> {
    probe: String,
    provider: &'a str,
    name: &'a str,
    address: String,
    semaphore: Option<String>,
    arguments: Vec<&'a str>,
    /// Why the arguments can't be read.
    error: Option<String>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    args.debug.warn_of_missing_directories();
    let options = args.debug.options();
    // For this command, a bare name means a file in the working directory, if there is one.
    let path = if args.binary.is_file() {
        PathBuf::from(".").join(&args.binary)
    } else {
        args.binary.clone()
    };
    let mut text = String::new();
    for file in TargetFiles::host().find(&path)? {
        let mut notes = Notes::read(&file, &options)?;
        notes.warnings.iter().for_each(warn);
        if notes.sites.is_empty() {
            say(format_args!("{} has no USDT probes", file.path.display()));
        }
        let key = |note: &Note| (note.provider.clone(), note.name.clone(), note.address);
        notes.sites.sort_by_cached_key(key);
        let sites: Vec<_> = notes.sites.iter().map(|note| list(args, &notes, note)).collect();
        let width = sites.iter().map(|site| site.probe.chars().count()).max().unwrap_or(0).min(100);
        for site in sites {
            if let Some(error) = &site.error {
                warn(format_args!(
                    "{}: no arguments are read at {}: {error}",
                    site.probe, site.address
                ));
            }
            text += &if args.json { serde_json::to_string(&site)? } else { line(&site, width) };
            text.push('\n');
        }
    }
    write_whole(Path::new("-"), None, |out| out.write_all(text.as_bytes()))?;
    Ok(ExitCode::SUCCESS)
}

fn list<'a>(args: &Args, notes: &Notes<'_>, note: &'a Note) -> Listed<'a> {
    let (provider, name) = (note.provider.clone(), note.name.clone());
    Listed {
        probe: Probe::Usdt { path: args.binary.clone(), provider, name }.to_string(),
        provider: &note.provider,
        name: &note.name,
        address: format!("{:#x}", note.address),
        semaphore: note.semaphore.map(|address| format!("{address:#x}")),
        arguments: note.argument_texts().collect(),
        error: notes.arguments(note).err().map(|error| format!("{error:#}")),
    }
}

fn line(site: &Listed<'_>, width: usize) -> String {
    let semaphore = if site.semaphore.is_some() { "semaphore" } else { "" };
    let (probe, address, arguments) = (&site.probe, &site.address, site.arguments.join(" "));
    terminal_safe(format!("{probe:width$}  {address:>9}  {semaphore:9}  {arguments}").trim_end())
}

//! `ehbpf check`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use ehbpf_compiler::{Finding, Report, check};
use ehbpf_symbolize::{Options, Symbolizer};
use serde_json::json;

use super::binary_file::{BinaryFile, DebugArgs};
use super::{FAILURE, say, warn};
use crate::host::text::terminal_safe;
use crate::host::text::with_commas;
use crate::output::write_whole;

const WRONG_CFI: u8 = 3;

/// Check a binary's table and BPF against its CFI, and its CFI against its code
#[derive(clap::Args)]
#[command(
    after_help = "The exit status is 3 if a binary's own CFI is wrong, and 1 if ehbpf is or if a file can't be read.

Examples:
  ehbpf check ./server           find the functions whose stacks would be wrong
  ehbpf check --json build/*.so  many binaries, for a script"
)]
pub struct Args {
    /// Executables and shared libraries
    #[arg(value_name = "BINARY", required = true)]
    binaries: Vec<PathBuf>,

    /// Print one JSON object for each binary
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    debug: DebugArgs,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    args.debug.warn_of_missing_directories();
    let options = args.debug.options();
    let (mut failed, mut wrong) = (false, false);
    write_whole(Path::new("-"), None, |out| {
        for path in &args.binaries {
            match CheckedBinary::of(path, &options) {
                Ok(checked) => {
                    let faults = || checked.report.findings.iter().map(|finding| finding.fault);
                    failed |= faults().any(|fault| !fault.is_in_binary());
                    wrong |= faults().any(|fault| fault.is_in_binary());
                    if args.json {
                        checked.write_json(out)?
                    } else {
                        checked.write_text(out)?
                    }
                    out.flush()?;
                }
                Err(error) => {
                    failed = true;
                    say(format_args!("error: '{}': {error:#}", path.display()));
                }
            }
        }
        Ok(())
    })?;
    if wrong && !args.json {
        say(
            "a binary's own unwind information is wrong in these functions, so stacks through them \
             may be wrong or incomplete; that matters only if they are in your profile",
        );
    }
    Ok(ExitCode::from(match (failed, wrong) {
        (true, _) => FAILURE,
        (_, true) => WRONG_CFI,
        _ => 0,
    }))
}

struct CheckedBinary<'a> {
    path: &'a Path,
    report: Report,
    /// The name of each finding's function.
    names: Vec<Option<String>>,
}

impl<'a> CheckedBinary<'a> {
    fn of(path: &'a Path, options: &Options) -> Result<Self> {
        let input = BinaryFile::open(path, options)?;
        input.warnings.iter().for_each(warn);
        let report = check(&input.compile()?, &input.file, input.debug_file())?;
        let binary = input.binary.filter(|_| !report.findings.is_empty());
        let mut symbolizer = binary.map(|binary| Symbolizer::new(binary, options));
        let name = |finding: &Finding| {
            let frames =
                symbolizer.as_mut().filter(|_| finding.function != 0)?.lookup(finding.function);
            Some(frames.last()?.function.to_string())
        };
        let names = report.findings.iter().map(name).collect();
        Ok(Self { path, report, names })
    }

    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let path = terminal_safe(self.path.as_os_str().as_encoded_bytes());
        let Report { fdes, rows, findings, .. } = &self.report;
        for (finding, name) in findings.iter().zip(&self.names) {
            let Finding { fault, function, address, message, .. } = finding;
            let place = match name {
                Some(name) => format!(" in {} at {address:#x}", terminal_safe(name)),
                None if *function == 0 => String::new(),
                None => format!(" in the function {function:#x} at {address:#x}"),
            };
            writeln!(out, "{path}: {}{place}: {message}", fault.token())?;
        }
        let verdict = match findings.len() {
            0 => "ok".into(),
            1 => "1 finding".into(),
            count => format!("{count} findings"),
        };
        writeln!(
            out,
            "{path}: {verdict} ({} rows of {} FDEs checked)",
            with_commas(*rows),
            with_commas(*fdes)
        )
    }

    fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let finding = |(finding, name): (&Finding, _)| {
            json!({
                "kind": finding.fault.token(),
                "function": name,
                "function_address": format!("{:#x}", finding.function),
                "address": format!("{:#x}", finding.address),
                "message": finding.message,
            })
        };
        let object = json!({
            "path": self.path.to_string_lossy(),
            "fdes": self.report.fdes,
            "rows": self.report.rows,
            "findings": Vec::from_iter(self.report.findings.iter().zip(&self.names).map(finding)),
        });
        writeln!(out, "{object}")
    }
}

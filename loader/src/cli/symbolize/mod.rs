//! `ehbpf symbolize`.

mod addresses;

use std::ffi::OsString;
use std::io::{self, BufReader, BufWriter, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use ehbpf_symbolize::{Binary, Frame, Symbfile, Symbolizer};
use serde::Serialize;

use super::debug_files::DebugFileArgs;
use super::{say, warn};
use crate::host::Warnings;
use crate::host::text::terminal_safe;
use crate::names::ProcessSymbolizer;
use crate::output::UsageError;
use crate::process::RuntimeAddress;

/// Name addresses: the function, file and line of each, with its inlined frames
#[derive(clap::Args)]
#[command(
    override_usage = "ehbpf symbolize [OPTIONS] <BINARY|SYMBFILE|-p PID> [ADDRESS]...",
    after_help = "Examples:
  ehbpf symbolize ./server 0x1a2b 1c40        addresses in the ELF file
  ehbpf symbolize -p 1234 7f31c2a9b1d0        addresses in a running process
  ehbpf symbolize --json server.symbfile < addresses.txt"
)]
pub struct Args {
    /// A binary or a symbfile, unless -p is given; then addresses in hex, which are read from
    /// standard input if there are none
    #[arg(value_name = "BINARY|ADDRESS", required_unless_present = "pid")]
    words: Vec<OsString>,

    /// Name the addresses of this running process
    #[arg(short, long)]
    pid: Option<u32>,

    /// Look each address up one byte back, in the call that returns to it
    #[arg(long)]
    return_addresses: bool,

    /// Give only the function that holds the code, with the line in it
    #[arg(long)]
    no_inlines: bool,

    /// Write one JSON object a line
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    debug_files: DebugFileArgs,
}

enum Subject {
    Binary(Box<Symbolizer>),
    Symbfile(Symbfile),
    Process(Box<ProcessSymbolizer>),
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let (path, words) = args.words.split_at(usize::from(args.pid.is_none()));
    let given = words.iter().map(|word| addresses::parse(&word.to_string_lossy()));
    let given = given.collect::<Result<Vec<_>, _>>().map_err(UsageError)?.concat();
    args.debug_files.warnings().for_each(warn);
    let options = args.debug_files.options();
    let warnings = Warnings::default();
    let subject = match args.pid {
        Some(pid) => Subject::Process(ProcessSymbolizer::open(pid, options, &warnings)?.into()),
        None if Symbfile::is_at(&path[0]) => Subject::Symbfile(Symbfile::open(&path[0])?),
        None => {
            Subject::Binary(Symbolizer::new(Binary::open(Path::new(&path[0]))?, &options).into())
        }
    };
    let mut session = SymbolizeSession {
        args,
        subject,
        warnings,
        output: BufWriter::with_capacity(64 << 10, io::stdout().lock()),
        status: ExitCode::SUCCESS,
    };
    let answered = if words.is_empty() { session.answer_input() } else { session.answer(&given) };
    match answered.and_then(|()| Ok(session.output.flush()?)) {
        Err(error) if !is_closed_pipe(&error) => Err(error),
        _ => Ok(session.status),
    }
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe)
}

struct SymbolizeSession<'a> {
    args: &'a Args,
    subject: Subject,
    warnings: Warnings,
    output: BufWriter<io::StdoutLock<'static>>,
    status: ExitCode,
}

impl SymbolizeSession<'_> {
    fn answer_input(&mut self) -> Result<()> {
        let mut lines =
            addresses::AddressLines::new(BufReader::with_capacity(64 << 10, io::stdin()));
        loop {
            // Flush before blocking, since whoever writes to us may wait for an answer first.
            if lines.would_wait() {
                self.output.flush()?;
                if let Subject::Process(process) = &mut self.subject {
                    process.start_batch();
                }
            }
            match lines.next().context("cannot read standard input")? {
                Some(Ok(addresses)) => self.answer(&addresses)?,
                Some(Err(message)) => {
                    self.output.flush()?;
                    say(format_args!("error: standard input, {message}"));
                    self.status = ExitCode::FAILURE;
                }
                None => return Ok(()),
            }
        }
    }

    fn answer(&mut self, addresses: &[u64]) -> Result<()> {
        for &address in addresses {
            let mut frames = self.lookup(address.wrapping_sub(self.args.return_addresses.into()));
            frames.retain(|frame| !(self.args.no_inlines && frame.inlined));
            let write = if self.args.json { write_json } else { write_text };
            write(&mut self.output, address, &frames).context("cannot write to standard output")?;
        }
        Ok(())
    }

    fn lookup(&mut self, address: u64) -> Vec<Frame> {
        match &mut self.subject {
            Subject::Binary(symbolizer) => lookup_and_warn(symbolizer, address),
            Subject::Symbfile(symbfile) => symbfile.lookup(address),
            Subject::Process(process) => {
                let frames = process.lookup(RuntimeAddress(address));
                self.warnings.print();
                frames
            }
        }
    }
}

fn lookup_and_warn(symbolizer: &mut Symbolizer, address: u64) -> Vec<Frame> {
    let frames = symbolizer.lookup(address);
    symbolizer.take_warnings().iter().for_each(warn);
    frames
}

fn write_text(output: &mut dyn Write, address: u64, frames: &[Frame]) -> io::Result<()> {
    if frames.is_empty() {
        return writeln!(output, "{address:#x} ??");
    }
    for frame in frames {
        write!(output, "{address:#x} {}", terminal_safe(&*frame.function))?;
        if let Some(file) = &frame.file {
            write!(output, " at {}", terminal_safe(&**file))?;
            frame.line.map_or(Ok(()), |line| write!(output, ":{line}"))?;
        }
        writeln!(output, "{}", if frame.inlined { " (inlined)" } else { "" })?;
    }
    Ok(())
}

fn write_json(output: &mut dyn Write, address: u64, frames: &[Frame]) -> io::Result<()> {
    #[derive(Serialize)]
    struct Answer<'a> {
        address: String,
        frames: Vec<JsonFrame<'a>>,
    }
    #[derive(Serialize)]
    struct JsonFrame<'a> {
        function: &'a str,
        file: Option<&'a str>,
        line: Option<u32>,
        inlined: bool,
    }
    let frames = frames.iter().map(|frame| JsonFrame {
        function: &frame.function,
        file: frame.file.as_deref(),
        line: frame.line,
        inlined: frame.inlined,
    });
    let answer = Answer { address: format!("{address:#x}"), frames: frames.collect() };
    let mut line = serde_json::to_vec(&answer)?;
    line.push(b'\n');
    output.write_all(&line)
}

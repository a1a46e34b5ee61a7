//! `ehbpf compile`.

mod inputs;
mod progress;
mod sink;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;

use anyhow::Result;
use ehbpf_compiler::Error;
use serde::Serialize;

use super::binary_file::{BinaryFile, DebugArgs};
use super::cache::CacheArgs;
use super::{FAILURE, say, warn};
use crate::binary::CUT_SHORT;
use crate::host::Caller;
use crate::host::text::terminal_safe;
use crate::host::text::with_commas;
use crate::output::{UsageError, write_whole};
use inputs::InputFile;
use progress::ProgressBar;
use sink::ArtifactSink;

/// Compile binaries ahead of time, into the cache or for --artifacts
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo ehbpf compile ./server               into root's cache, so that a recording starts at once
  ehbpf compile /usr/bin -o artifacts/      a whole directory, for --artifacts
  ehbpf compile --json ./server -o s.ehbpf  one file, and the size of its table")]
pub struct Args {
    /// Executables, shared libraries, and directories to search for them
    #[arg(value_name = "BINARY", required = true)]
    inputs: Vec<PathBuf>,

    /// A file for one binary's artifact, or a directory for any number [default: the cache]
    #[arg(short, long, value_name = "FILE|DIR")]
    output: Option<PathBuf>,

    /// Print one JSON object for each binary
    #[arg(long)]
    json: bool,

    /// Leave out the BPF of `--engine code`, which takes most of the time and space
    #[arg(long)]
    no_chunks: bool,

    /// Binaries to compile at once [default: the number of CPUs]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZero<usize>>,

    /// Under sudo, let root own the outputs
    #[arg(long)]
    as_root: bool,

    #[command(flatten)]
    debug: DebugArgs,

    #[command(flatten)]
    cache: CacheArgs,
}

/// A line of `--json`.
#[derive(Serialize)]
struct Compiled {
    path: String,
    build_id: Option<String>,
    fdes: u64,
    rows: u64,
    rules: u64,
    unsupported_rows: u64,
    bad_entries: u64,
    eh_frame_bytes: u64,
    table_bytes: u64,
    chunks: usize,
    instructions: usize,
    artifact: Option<String>,
    #[serde(skip)]
    warnings: Vec<String>,
}

#[derive(Default)]
struct CompileTotals {
    compiled: u64,
    rows: u64,
    unsupported_rows: u64,
    not_elf: u64,
    /// Object files, debug files, and binaries for other machines.
    other_elf: u64,
    failed: u64,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    args.debug.warn_of_missing_directories();
    let caller = Caller::from_sudo().filter(|_| !args.as_root);
    let sink = ArtifactSink::prepare(args.output.as_deref(), &args.inputs, &args.cache, caller)?;
    if sink.is_stdout() && args.json {
        return Err(UsageError("--json and `-o -` can't share standard output".into()).into());
    }
    let (files, unreadable) = inputs::expand(&args.inputs);
    let mut totals = CompileTotals::default();
    for (path, error) in unreadable {
        totals.fail(&path, &error.into());
    }

    let mut finished = false;
    let mut report = |out: &mut dyn Write| {
        in_order(args, &files, &sink, |file, result| match result {
            Ok(compiled) => {
                totals.add(&compiled);
                if args.json {
                    compiled.write_json(out)?
                } else {
                    compiled.write_text(out)?
                }
                out.flush()
            }
            Err(error) => {
                // A file of another kind is a failure only if it is the one that was asked for.
                if file.is_named && files.len() == 1 {
                    totals.fail(&file.path, &error)
                } else {
                    totals.skip_or_fail(file, &error)
                }
                Ok(())
            }
        })?;
        finished = true;
        Ok(())
    };
    if sink.is_stdout() {
        report(&mut io::sink())?;
    } else {
        write_whole(Path::new("-"), None, report)?;
    }
    if finished && (files.len() > 1 || args.inputs.iter().any(|input| input.is_dir())) {
        say(&totals);
    }
    Ok(ExitCode::from(if totals.failed > 0 { FAILURE } else { 0 }))
}

/// Compiles on several threads, and passes the results to `take` in the order of `files`.
fn in_order(
    args: &Args,
    files: &[InputFile],
    sink: &ArtifactSink,
    mut take: impl FnMut(&InputFile, Result<Compiled>) -> io::Result<()>,
) -> io::Result<()> {
    let jobs = args.jobs.or(thread::available_parallelism().ok()).map_or(1, NonZero::get);
    let next = &AtomicUsize::new(0);
    thread::scope(|scope| {
        let (sender, results) = mpsc::channel();
        for sender in std::iter::repeat_n(sender, jobs.min(files.len())) {
            thread::Builder::new().spawn_scoped(scope, move || {
                loop {
                    let index = next.fetch_add(1, Ordering::Relaxed);
                    let Some(file) = files.get(index) else { break };
                    if sender.send((index, compile(args, file, sink))).is_err() {
                        break;
                    }
                }
            })?;
        }
        let progress = ProgressBar::new(files.len());
        let (mut early, mut taken) = (BTreeMap::new(), 0);
        for (done, (index, result)) in results.into_iter().enumerate() {
            early.insert(index, result);
            progress.erase();
            while let Some(result) = early.remove(&taken) {
                take(&files[taken], result)?;
                taken += 1;
            }
            progress.draw(done + 1);
        }
        Ok(())
    })
}

fn compile(args: &Args, file: &InputFile, sink: &ArtifactSink) -> Result<Compiled> {
    let path = &file.path;
    let input = BinaryFile::open_below(file.root.as_deref(), path, &args.debug.options())?;
    let artifact = if args.no_chunks { input.compile_table()? } else { input.compile()? };
    let (summary, mut warnings) = (artifact.summary(), input.warnings);
    warnings.extend(summary.is_cut_short.then(|| format!("'{}': {CUT_SHORT}", path.display())));
    Ok(Compiled {
        path: path.to_string_lossy().into(),
        build_id: artifact.build_id().map(hex::encode),
        fdes: summary.fdes,
        rows: summary.rows,
        rules: summary.rules,
        unsupported_rows: summary.unsupported_rows,
        bad_entries: summary.bad_entries,
        eh_frame_bytes: summary.eh_frame_bytes,
        table_bytes: artifact.table().as_bytes().len() as u64,
        chunks: artifact.chunks().map_or(0, |chunks| chunks.len()),
        instructions: artifact.chunks().map_or(0, |chunks| chunks.instructions()),
        artifact: sink.put(&artifact)?.map(|path| path.to_string_lossy().into()),
        warnings,
    })
}

impl Compiled {
    fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "{}", serde_json::to_string(self)?)
    }

    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let (rows, bytes) = (with_commas(self.rows), with_commas(self.table_bytes));
        write!(out, "{}: {rows} rows in {bytes} bytes", terminal_safe(&self.path))?;
        if let Some(artifact) = &self.artifact {
            write!(out, " -> {}", terminal_safe(artifact))?;
        }
        writeln!(out)
    }
}

impl CompileTotals {
    fn add(&mut self, compiled: &Compiled) {
        let Compiled { path, rows, unsupported_rows, bad_entries, .. } = compiled;
        compiled.warnings.iter().for_each(warn);
        self.compiled += 1;
        self.rows += rows;
        self.unsupported_rows += unsupported_rows;
        if unsupported_rows + bad_entries > 0 {
            warn(format_args!(
                "'{path}': some CFI can't be used (rows: {unsupported_rows}, whole entries: {bad_entries}); `ehbpf check` says why"
            ));
        }
    }

    fn skip_or_fail(&mut self, file: &InputFile, error: &anyhow::Error) {
        match error.downcast_ref() {
            Some(Error::NotElf) => self.not_elf += 1,
            Some(Error::Machine(_) | Error::NotLoadable(_)) => self.other_elf += 1,
            _ => return self.fail(&file.path, error),
        }
        if file.is_named {
            warn(format_args!("skipping '{}': {error}", file.path.display()));
        }
    }

    fn fail(&mut self, path: &Path, error: &anyhow::Error) {
        self.failed += 1;
        say(format_args!("error: '{}': {error:#}", path.display()));
    }
}

impl std::fmt::Display for CompileTotals {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [compiled, rows, unsupported] =
            [self.compiled, self.rows, self.unsupported_rows].map(with_commas);
        let noun = if self.compiled == 1 { "binary" } else { "binaries" };
        write!(f, "compiled {compiled} {noun}: {rows} rows, {unsupported} unsupported")?;
        for (count, what) in [
            (self.not_elf, "skipped as not ELF"),
            (self.other_elf, "skipped as object files, debug files or for other machines"),
            (self.failed, "failed"),
        ] {
            if count > 0 {
                write!(f, "; {} {what}", with_commas(count))?;
            }
        }
        Ok(())
    }
}

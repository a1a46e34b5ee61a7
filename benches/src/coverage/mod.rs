//! Measures how many stacks of real programs are whole, compared with perf's DWARF mode.

pub mod inputs;
mod perf;
mod unusual;

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::recording::{self, Stats, output, share};
use crate::series::Series;

/// perf's share can be 0% in one run of a program and 95% in the next.
const PERF_RUNS: usize = 5;

/// Each program's name and command. They run in the directory that [`inputs::write`] fills.
pub const PROGRAMS: [(&str, &str); 8] = [
    ("gcc", "gcc -O2 -c large.c"),
    ("python3", "/usr/bin/python3 work.py"),
    ("openssl", "openssl speed -seconds 1 -bytes 8192 -evp aes-256-gcm sha256 rsa2048"),
    ("rustc", "rustc -O --crate-type lib --emit obj work.rs"),
    ("xz", "xz -T2 --block-size=1MiB -kf data"),
    ("make", "make -sB -j2"),
    ("node", "node --perf-basic-prof work.js"),
    (
        "java",
        "java -XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit Work.java",
    ),
];

/// The share of whole stacks in real programs, beside perf's DWARF mode
#[derive(clap::Args)]
pub struct Args {
    /// Only these programs
    #[arg(value_parser = names())]
    only: Vec<String>,
    /// Leave perf's column empty
    #[arg(long)]
    no_perf: bool,
}

fn names() -> Vec<&'static str> {
    let unusual = unusual::PROGRAMS.iter().map(|program| program.name);
    PROGRAMS.iter().map(|(name, _)| *name).chain(unusual).collect()
}

pub fn run(args: &Args) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let directory = directory.path();
    inputs::write(directory)?;
    unusual::write_sources(directory)?;
    println!(
        "| program | samples | whole | in the kernel after 1 s | lost | incomplete | perf's DWARF mode, % |"
    );
    println!("|---|--:|--:|--:|--:|---|--:|");
    let is_wanted = |name: &str| args.only.is_empty() || args.only.iter().any(|only| only == name);
    for (name, command) in PROGRAMS.into_iter().filter(|(name, _)| is_wanted(name)) {
        print_row(directory, name, &Vec::from_iter(command.split(' ')), args)?;
    }
    for program in unusual::PROGRAMS.iter().filter(|program| is_wanted(program.name)) {
        match program.prepare(directory)? {
            Some(words) => print_row(directory, program.name, &words, args)?,
            None => eprintln!("SKIPPED {}: install {}", program.name, program.packages),
        }
    }
    Ok(())
}

fn print_row(directory: &Path, name: &str, words: &[&str], args: &Args) -> Result<()> {
    let ours = measure(directory, words)?;
    let runs = if args.no_perf { 0 } else { PERF_RUNS };
    let mut files = perf::Files::new();
    let theirs = (0..runs).map(|_| perf::share_reaching_entry(directory, words, &mut files));
    let theirs = Series(theirs.collect::<Result<_>>()?);
    println!("| {name} | {ours} | {} |", theirs.show(100.0, 0));
    Ok(())
}

fn measure(directory: &Path, words: &[&str]) -> Result<String> {
    let options = ["--timeline", "-o", "ours.pb.gz", "--"];
    output(recording::command(directory)?.args(options).args(words))?;
    let stats = Stats::read(directory)?;
    let mut report = Command::new(crate::ehbpf()?);
    report.arg("report").arg(directory.join("ours.pb.gz"));
    let stacks = output(report.args(["--from", "1s", "-o", "-"]))?;
    let count = |line: &str| line.rsplit(' ').next()?.parse::<u64>().ok();
    let late: u64 = stacks.lines().filter_map(count).sum();
    let helped = stats.get("in_user_space_after_first_second")?;
    Ok(format!(
        "{} | {} | {} | {} | {}",
        stats.get("samples")?,
        stats.whole()?,
        share(late.saturating_sub(helped), late),
        stats.get("lost")?,
        stats.incomplete()
    ))
}

//! Measures how many stacks of real programs are whole, compared with perf's DWARF mode.

pub mod inputs;
mod perf;

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::recording::{self, Stats, output, share};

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
    #[arg(value_parser = PROGRAMS.map(|(name, _)| name))]
    only: Vec<String>,
    /// Leave perf's column empty
    #[arg(long)]
    no_perf: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let directory = directory.path();
    inputs::write(directory)?;
    println!(
        "| program | samples | whole | in the kernel after 1 s | lost | incomplete | perf's DWARF mode |"
    );
    println!("|---|--:|--:|--:|--:|---|--:|");
    for (name, command) in PROGRAMS {
        if !args.only.is_empty() && !args.only.iter().any(|only| only == name) {
            continue;
        }
        let words: Vec<_> = command.split(' ').collect();
        let ours = measure(directory, &words)?;
        let theirs = if args.no_perf {
            "–".to_owned()
        } else {
            perf::share_reaching_entry(directory, &words)?
        };
        println!("| {name} | {ours} | {theirs} |");
    }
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

//! Measures how much a recording slows a target that does little but change its code mappings.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::{Args, FREQUENCY};
use crate::recording::{Stats, output};
use crate::series::Series;

/// The modes of `churn.c`, and what each does.
const MODES: [(&str, &str); 6] = [
    ("load", "`dlopen` and `dlclose`"),
    ("flip", "two `mprotect`s of JIT code, and a call"),
    ("flip-and-run", "the same, and 50 calls"),
    ("anonymous", "`mmap` and `munmap` of code, beside 30,000 JIT regions"),
    ("files", "the same of a file, beside 30,000 mappings of it"),
    ("call", "a call through one of 20,000 JIT regions"),
];
const MILLISECONDS: u32 = 700;
/// The machine's speed drifts, so each round has this many short pairs of runs.
const PAIRS: u32 = 3;

pub fn table(args: &Args, directory: &Path) -> Result<String> {
    fs::write(directory.join("churn.c"), include_str!("churn.c"))?;
    for flags in ["-o churn -ldl", "-o churn.so -DLIBRARY -shared -fPIC"] {
        let mut gcc = Command::new("gcc");
        output(gcc.args(["-O2", "churn.c"]).args(flags.split(' ')).current_dir(directory))?;
    }
    let mut text =
        "| the target's loop | alone, µs | slowdown, % | whole, % | in the kernel, % |\n\
                    |---|--:|--:|--:|--:|\n"
            .to_owned();
    for (mode, description) in MODES {
        let words = ["./churn", mode, &MILLISECONDS.to_string()];
        let time = |command: &mut Command| -> Result<f64> {
            let turns: f64 = output(command.current_dir(directory))?.trim().parse()?;
            Ok(f64::from(MILLISECONDS) * 1000.0 / turns)
        };
        let [mut alone, mut slowdown, mut whole, mut in_kernel] =
            [(); 4].map(|()| Series::default());
        for _ in 0..PAIRS * args.rounds {
            let base = time(Command::new(words[0]).args(&words[1..]))?;
            let mut ehbpf = super::record(&args.engines[0], FREQUENCY, directory)?;
            slowdown
                .0
                .push(time(ehbpf.args(["-o", "stacks.folded", "--"]).args(words))? / base - 1.0);
            alone.0.push(base);
            let stats = Stats::read(directory)?;
            let samples = stats.get("samples")? as f64;
            whole.0.push(stats.get("complete")? as f64 / samples);
            in_kernel.0.push(stats.get("in_kernel")? as f64 / samples);
        }
        let (alone, slowdown) = (alone.median(), slowdown.show(100.0, 0));
        let [whole, in_kernel] = [whole, in_kernel].map(|share| 100.0 * share.median());
        writeln!(
            text,
            "| {description} | {alone:.1} | {slowdown} | {whole:.1} | {in_kernel:.0} |"
        )?;
    }
    Ok(text)
}

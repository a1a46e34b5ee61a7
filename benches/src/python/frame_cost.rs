//! The BPF time that a Python frame adds to a sample.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::Args;
use crate::recording::{Stats, output};
use crate::series::Series;

const FRAMES: usize = 50;
const SHAPES: [&str; 3] = ["warm", "once", "recursive"];

pub fn table(args: &Args, directory: &Path) -> Result<String> {
    let mut text =
        "| interpreter | calls that repeat, ns | calls made once, ns | recursion, ns |\n\
        |---|--:|--:|--:|\n"
            .to_owned();
    for python in &args.pythons {
        let name = "import sys; print('%d.%d' % sys.version_info[:2] + sys.abiflags)";
        write!(text, "| {} |", output(Command::new(python).args(["-c", name]))?.trim())?;
        // The first run fills the cache of artifacts.
        time_per_sample(python, SHAPES[0], &[], directory)?;
        for shape in SHAPES {
            let added = |_| {
                let with = time_per_sample(python, shape, &[], directory)?;
                let without = time_per_sample(python, shape, &["--no-runtimes"], directory)?;
                Ok((with - without) / FRAMES as f64)
            };
            write!(
                text,
                " {} |",
                Series((0..args.rounds).map(added).collect::<Result<_>>()?).show(1.0, 0)
            )?;
        }
        text.push('\n');
    }
    Ok(text)
}

fn time_per_sample(python: &Path, shape: &str, options: &[&str], directory: &Path) -> Result<f64> {
    let mut ehbpf = crate::speed::record("auto", 999, directory)?;
    ehbpf.args(options).args(["-o", "stacks.folded", "--"]).arg(python);
    output(ehbpf.args(["-S", "frames.py", shape, &FRAMES.to_string()]))?;
    let stats = Stats::read(directory)?;
    let folded = fs::read_to_string(directory.join("stacks.folded"))?;
    let is_right =
        |stack: &&str| stack.matches("_[p]").count() == if options.is_empty() { FRAMES } else { 0 };
    let right: u64 = folded
        .lines()
        .filter(is_right)
        .flat_map(|it| it.rsplit(' ').next()?.parse::<u64>().ok())
        .sum();
    let samples = stats.get("samples")?;
    ensure!(right * 10 > samples * 9, "only {right} of {samples} samples have all their frames");
    let walks = samples - stats.get("cpu_time/skipped")?;
    Ok(stats.get("run_time/ehbpf_entry/nanoseconds")? as f64 / walks as f64)
}

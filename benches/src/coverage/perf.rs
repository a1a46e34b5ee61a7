//! `perf record --call-graph dwarf`, with its default of 8 KiB of stack a sample.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use ehbpf_compiler::Artifact;
use ehbpf_symbolize::Binary;

use crate::recording::output;

/// The frequency is low because `perf script` is slow, and a percentage needs few samples.
const RECORD: &str = "record -q -N -o perf.data -e cpu-clock -F 199 --call-graph dwarf --";
const SCRIPT: &str = "script -i perf.data --no-inline --max-stack 4096 -F comm,ip,dso";

/// The binaries that have been compiled, by path. The runs of one program share them.
pub type Files = HashMap<String, Option<(Binary, Artifact)>>;

/// Returns the share of samples with user frames whose stack reaches an outermost frame.
/// Judging by function names would be unfair to perf, since stripped files have none for `_start`
/// or `clone3`.
pub fn share_reaching_entry(directory: &Path, words: &[&str], files: &mut Files) -> Result<f64> {
    let perf = |arguments: &str| {
        let mut perf = Command::new("perf");
        perf.args(arguments.split(' ')).current_dir(directory);
        perf.env_remove("DEBUGINFOD_URLS");
        perf
    };
    output(perf(RECORD).args(words))?;
    let script = output(&mut perf(SCRIPT))?;

    let (mut reached, mut all) = (0, 0_u32);
    for sample in script.split_terminator("\n\n") {
        let frames: Vec<_> = sample.lines().filter_map(parse_frame).collect();
        if !frames.is_empty() && frames.iter().all(|(_, path)| path.starts_with("[kernel")) {
            continue;
        }
        all += 1;
        reached += u32::from(frames.iter().any(|&(offset, path)| {
            let file = files.entry(path.to_owned()).or_insert_with(|| open(path));
            file.as_ref().is_some_and(|(binary, artifact)| {
                let address = binary.address_of_offset(offset);
                address.is_some_and(|address| is_outermost(artifact, address))
            })
        }));
    }
    ensure!(all > 0, "perf took no samples of {words:?}");
    Ok(f64::from(reached) / f64::from(all))
}

/// Parses a line of `perf script` into a file offset and a path.
fn parse_frame(line: &str) -> Option<(u64, &str)> {
    let (offset, path) = line.strip_prefix('\t')?.trim().split_once(" (")?;
    Some((u64::from_str_radix(offset, 16).ok()?, path.strip_suffix(')')?))
}

fn open(path: &str) -> Option<(Binary, Artifact)> {
    let artifact = ehbpf_compiler::compile_from(&File::open(path).ok()?, None).ok()?;
    Some((Binary::open(path).ok()?, artifact))
}

fn is_outermost(artifact: &Artifact, address: u64) -> bool {
    let rule = artifact.table().lookup(address);
    rule.is_some_and(|rule| rule.is_outermost())
}

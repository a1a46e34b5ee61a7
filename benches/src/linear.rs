//! Whether the cost of compiling is linear, on generated binaries of up to ten times libLLVM's
//! rows.

#[expect(dead_code)]
#[path = "../../compiler/tests/unwind/handmade.rs"]
mod handmade;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use ehbpf_compiler::compile;

use crate::cost;
use handmade::{CODE, EhFrame, uleb};

/// As in Debian 12's libLLVM-15.
const LLVM_ROWS: u64 = 886_941;
const FRAME_SIZES: u64 = 250;
const ROWS_PER_FUNCTION: u64 = 8;
const FUNCTION_BYTES: u64 = 64;

/// The cost of `ehbpf compile` as the rows grow
#[derive(clap::Args)]
pub struct Args {
    /// Multiples of libLLVM's rows
    #[arg(default_values_t = [1, 2, 5, 10])]
    times: Vec<u64>,

    /// Leave out the BPF, which takes most of the time
    #[arg(long)]
    no_chunks: bool,
}

pub fn run(args: &Args) -> Result<()> {
    println!("| times libLLVM | rows | what | CPU, s | ns a row | peak, MiB | bytes a row |");
    println!("|--:|--:|---|--:|--:|--:|--:|");
    let (ehbpf, null, file) =
        (crate::ehbpf()?, Path::new("/dev/null"), tempfile::NamedTempFile::new()?);
    let jobs = [("table", Some("--no-chunks")), ("table and BPF", None)];
    for (what, option) in jobs.into_iter().filter(|job| job.1.is_some() || !args.no_chunks) {
        for &times in &args.times {
            let elf = binary(times * LLVM_ROWS);
            fs::write(&file, &elf)?;
            let rows = compile(&elf)?.summary().rows;
            let mut command = vec![ehbpf.as_os_str(), "compile".as_ref(), "--no-cache".as_ref()];
            command.extend(
                option.map(std::ffi::OsStr::new).into_iter().chain([file.path().as_os_str()]),
            );
            let cost =
                cost::measure(&command, null, null, 600)?.context("ehbpf compile timed out")?;
            println!(
                "| {times} | {rows} | {what} | {:.2} | {:.0} | {:.0} | {:.0} |",
                cost.seconds,
                cost.seconds * 1e9 / rows as f64,
                cost.mebibytes,
                cost.mebibytes * f64::from(1 << 20) / rows as f64,
            );
        }
    }
    Ok(())
}

/// Generates a binary whose functions each save two registers and allocate a frame. The FDEs are
/// shuffled.
fn binary(rows: u64) -> Vec<u8> {
    /// This is prime, so its multiples visit every function.
    const STRIDE: u64 = 1_000_000_007;
    let functions = rows / ROWS_PER_FUNCTION;
    let add = |frames: EhFrame, number: u64| {
        let instructions = [
            &b"\x41\x0e\x10\x86\x02\x41\x0e\x18\x83\x03\x44\x0e"[..],
            &uleb(32 + 16 * (number % FRAME_SIZES)),
            b"\x60\x0a\x0e\x18\x41\x0e\x10\x41\x0e\x08\x41\x0b",
        ];
        frames.fde(CODE + number * FUNCTION_BYTES, FUNCTION_BYTES, &instructions.concat())
    };
    let frames = (0..functions).map(|index| index * STRIDE % functions).fold(EhFrame::new(), add);
    frames.elf_with(&[CODE], (functions * FUNCTION_BYTES) as usize)
}

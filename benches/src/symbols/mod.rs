//! Compares lookups with llvm-symbolizer and addr2line, and measures the memory of bulk extraction.

mod agreement;
mod functions;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cost::{Cost, measure};
use functions::Functions;

const ADDRESSES: usize = 10_000;
const PEER_SECONDS: u32 = 20;

/// The symbolizer's speed, memory and answers beside its peers'
#[derive(clap::Args)]
pub struct Args {
    /// Binaries with debug information. Unless given: libc (libc6-dbg), Ceph's common library
    /// (librados2-dbg) and Rust's standard library
    binaries: Vec<PathBuf>,

    /// Print each address at which we differ from llvm-symbolizer
    #[arg(long)]
    differences: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let binaries =
        if args.binaries.is_empty() { default_binaries()? } else { args.binaries.clone() };
    let mut tables = [
        "| binary | ehbpf | llvm-symbolizer | addr2line | time, to the faster peer | memory, to it |\n|---|---|---|---|---|---|",
        "| binary | agree with llvm-symbolizer | among them | the rest |\n|---|---|---|---|",
        "| binary | symbfile of ranges | cost of writing it | answers the same as the binary's |\n|---|---|---|---|",
    ]
    .map(str::to_owned);
    for binary in &binaries {
        let name = binary.file_name().unwrap_or_default().display();
        for (table, row) in tables.iter_mut().zip(compare(binary, args)?) {
            *table += &format!("\n| {name} | {row} |");
        }
    }
    println!("{}", tables.join("\n\n"));
    Ok(())
}

fn default_binaries() -> Result<Vec<PathBuf>> {
    let libraries = Command::new("rustc").args(["--print", "target-libdir"]).output()?;
    let libraries = Path::new(str::from_utf8(&libraries.stdout)?.trim()).read_dir()?;
    let mut libraries = libraries.flatten().map(|entry| entry.path());
    let system = Path::new("/usr/lib/x86_64-linux-gnu");
    let mut binaries = vec![system.join("libc.so.6"), system.join("ceph/libceph-common.so.2")];
    binaries.extend(libraries.find(|path| path.extension().is_some_and(|ending| ending == "so")));
    ensure!(
        binaries.iter().all(|path| path.exists()),
        "install libc6-dbg and librados2-dbg, or name binaries"
    );
    Ok(binaries)
}

/// Returns the binary's row in each table.
fn compare(binary: &Path, args: &Args) -> Result<[String; 3]> {
    let scratch = tempfile::tempdir()?;
    let file = |name: &str| scratch.path().join(name);
    let functions = Functions::read(binary)?;
    let addresses = functions.random_addresses(ADDRESSES);
    std::fs::write(
        file("addresses"),
        String::from_iter(addresses.iter().map(|a| format!("{a:#x}\n"))),
    )?;
    let (ehbpf, symbfile) = (crate::ehbpf()?, file("symbfile"));
    let run = |command: &str, subject: &Path, output: &str, limit| {
        let words = command.split(' ').map(|word| match word {
            "ehbpf" => ehbpf.as_os_str(),
            "SYMBFILE" => symbfile.as_os_str(),
            _ => OsStr::new(word),
        });
        let words = Vec::from_iter(words.chain([subject.as_os_str()]));
        measure(&words, &file("addresses"), &file(output), limit)
    };

    let ours = run("ehbpf symbolize --json", binary, "ours", 600)?;
    let llvm = run("llvm-symbolizer --output-style=JSON --no-demangle -e", binary, "llvm", 600)?;
    let binutils = run("addr2line -a -f -i -e", binary, "binutils", PEER_SECONDS)?;
    let peers = [llvm, binutils].into_iter().flatten();
    let faster = peers.min_by(|a, b| a.seconds.total_cmp(&b.seconds));
    let ratios = ours.zip(faster).map(|(ours, peer)| {
        format!("{:.2} | {:.2}", ours.seconds / peer.seconds, ours.mebibytes / peer.mebibytes)
    });
    let costs = [ours, llvm, binutils].map(show).join(" | ");

    let extraction = run("ehbpf symbols --ranges -o SYMBFILE", binary, "nothing", 600)?;
    run("ehbpf symbolize --json", &symbfile, "through symbfile", 600)?;
    let read = |name| std::fs::read_to_string(file(name));
    let (ours, through_symbfile) = (read("ours")?, read("through symbfile")?);
    let same = ours.lines().zip(through_symbfile.lines()).filter(|(a, b)| a == b).count();
    let size = symbfile.metadata()?.len() as f64 / f64::from(1 << 20);
    Ok([
        format!("{costs} | {}", ratios.unwrap_or_default()),
        agreement::tally(&ours, &read("llvm")?, &addresses, &functions, args.differences)?,
        format!("{size:.1} MiB | {} | {same} of {ADDRESSES}", show(extraction)),
    ])
}

fn show(cost: Option<Cost>) -> String {
    cost.map_or(format!("over {PEER_SECONDS} s"), |cost| {
        format!("{:.2} s, {:.0} MiB", cost.seconds, cost.mebibytes)
    })
}

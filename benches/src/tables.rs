//! Measures the size of tables, and the cost of compiling and loading them compared with gimli just
//! iterating over the rows.

use std::fs::{self, File};
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ehbpf_compiler::{Artifact, compile, compile_from};
use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindContext, UnwindSection};
use object::{Object, ObjectSection};

use crate::cost;

const ROUNDS: usize = 9;
const LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";

/// Table sizes, compile time and memory
#[derive(clap::Args)]
pub struct Args {
    /// [default: libc, cc1 and each libLLVM]
    binaries: Vec<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let binaries =
        if args.binaries.is_empty() { default_binaries()? } else { args.binaries.clone() };
    println!(
        "| binary | rows | rules | table bytes | bytes a row | gimli's walk, ms | compile, ms | to gimli | load and match, ms | peak, MiB |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|");
    for path in binaries {
        measure(&path).with_context(|| path.display().to_string())?;
    }
    Ok(())
}

fn default_binaries() -> Result<Vec<PathBuf>> {
    let cc1 = Command::new("gcc").arg("-print-prog-name=cc1").output().context("cannot run gcc")?;
    let mut llvm = Vec::new();
    for entry in fs::read_dir(LIBRARIES)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(b"libLLVM")
            && entry.file_type()?.is_file()
        {
            llvm.push(entry.path());
        }
    }
    llvm.sort();
    let first =
        vec![Path::new(LIBRARIES).join("libc.so.6"), String::from_utf8(cc1.stdout)?.trim().into()];
    Ok([first, llvm].concat())
}

fn measure(path: &Path) -> Result<()> {
    let (bytes, file) = (fs::read(path)?, File::open(path)?);
    let artifact = compile_from(&file, None)?;
    let stored = artifact.to_bytes();
    let elf = object::File::parse(&*bytes)?;
    let section = elf.section_by_name(".eh_frame").context("no .eh_frame")?;

    let contenders: [&dyn Fn() -> Result<()>; 3] = [
        &|| walk_rows(section.data()?, section.address()),
        &|| Ok(compile(&bytes).map(|artifact| drop(black_box(artifact)))?),
        &|| {
            ensure!(Artifact::from_bytes(&stored)?.matches(&file, None)?);
            Ok(())
        },
    ];
    let mut fastest = [f64::INFINITY; 3];
    for _ in 0..ROUNDS {
        for (contender, fastest) in contenders.iter().zip(&mut fastest) {
            let start = Instant::now();
            contender()?;
            *fastest = fastest.min(start.elapsed().as_secs_f64() * 1e3);
        }
    }
    let [gimli, compiling, loading] = fastest;

    let (ehbpf, null) = (crate::ehbpf()?, Path::new("/dev/null"));
    let command = [
        ehbpf.as_os_str(),
        "compile".as_ref(),
        "--no-chunks".as_ref(),
        "--no-cache".as_ref(),
        path.as_os_str(),
    ];
    let peak =
        cost::measure(&command, null, null, 60)?.context("ehbpf compile timed out")?.mebibytes;

    let (summary, size) = (artifact.summary(), artifact.table().as_bytes().len());
    println!(
        "| {} | {} | {} | {size} | {:.2} | {gimli:.1} | {compiling:.1} | {:.2} | {loading:.1} | {peak:.0} |",
        path.file_name().unwrap_or_default().display(),
        summary.rows,
        summary.rules,
        size as f64 / summary.rows as f64,
        compiling / gimli,
    );
    Ok(())
}

fn walk_rows(bytes: &[u8], address: u64) -> Result<()> {
    let section = EhFrame::new(bytes, LittleEndian);
    let bases = BaseAddresses::default().set_eh_frame(address);
    let mut context = UnwindContext::new();
    let mut entries = section.entries(&bases);
    while let Some(entry) = entries.next()? {
        if let CieOrFde::Fde(partial) = entry {
            let fde = partial.parse(EhFrame::cie_from_offset)?;
            let mut rows = fde.rows(&section, &bases, &mut context)?;
            while let Some(row) = rows.next_row()? {
                black_box(row);
            }
        }
    }
    Ok(())
}

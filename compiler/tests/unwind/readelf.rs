//! The rows of the system's own binaries, against `readelf --debug-dump=frames-interp`.

use std::collections::HashMap;
use std::fs::File;
use std::process::Command;
use std::sync::LazyLock;

use ehbpf_compiler::{Arch, Artifact, Row, Source, compile_from};

use super::toolchain::{BuildDir, checked};

type Cells<'a> = Vec<&'a str>;

/// Parses readelf's listing into each row's start, end and cells, sorted.
fn parse<'a>(listing: &'a str, columns: &[String]) -> Vec<(u64, u64, Cells<'a>)> {
    let hex = |text: &str| u64::from_str_radix(text, 16).unwrap();
    let mut cies = HashMap::new();
    let mut all = Vec::new();
    for entry in listing.split("\n\n") {
        let mut lines = entry.trim_start().lines();
        let title: Vec<_> = lines.next().unwrap_or("").split_whitespace().collect();
        let names: Vec<_> = lines.next().unwrap_or("").split_whitespace().collect();
        let mut rows: Vec<(u64, Cells)> = Vec::new();
        for line in lines {
            // readelf prints a register as `r5 (rdi)`.
            let cells: Vec<_> =
                line.split_whitespace().filter(|cell| !cell.starts_with('(')).collect();
            let cell = |column| names.iter().position(|&name| name == column).map(|at| cells[at]);
            rows.push((
                hex(cells[0]),
                columns.iter().map(|c| cell(c).filter(|&c| c != "s").unwrap_or("u")).collect(),
            ));
        }
        match title[..] {
            [offset, _, _, "CIE", ..] => {
                drop(cies.insert(offset, rows.last().map(|row| row.1.clone())))
            }
            [_, _, _, "FDE", cie, range] => {
                let (start, end) = range["pc=".len()..].split_once("..").unwrap();
                if rows.is_empty() {
                    rows.push((hex(start), cies[&cie["cie=".len()..]].clone().unwrap()));
                }
                let ends = rows.iter().skip(1).map(|row| row.0).chain([hex(end)]);
                all.extend(
                    rows.iter()
                        .zip(ends)
                        .map(|(row, next)| (row.0, next.min(hex(end)), row.1.clone())),
                );
            }
            _ => {}
        }
    }
    all.retain(|row| row.0 < row.1);
    all.sort();
    all
}

fn agrees(path_command: &str) -> Artifact {
    let build_dir = BuildDir::with("empty", "");
    let path = build_dir.run(path_command);
    let listing =
        build_dir.run(&format!("readelf --debug-dump=frames-interp,no-follow-links {path}"));
    let artifact = compile_from(&File::open(path.trim()).unwrap(), None).unwrap();
    assert_eq!(artifact.summary().unsupported_rows, 0);
    let rows: Vec<Row> = artifact.rows().collect();

    let arch = artifact.arch();
    let saved = arch.callee_saved().iter().map(|register| register.display(arch).to_string());
    let columns: Vec<_> = ["CFA".into(), "ra".into()].into_iter().chain(saved).collect();
    let expected = parse(&listing, &columns);
    assert!(expected.len() > 1000);
    for &(start, end, ref cells) in &expected {
        // A few rows are split, where the code shows more than the CFI does.
        let mut next = start;
        for row in rows[rows.partition_point(|row| row.end <= start)..]
            .iter()
            .take_while(|row| row.start < end)
        {
            let text = row.display(arch).to_string();
            assert!(row.start <= next, "{next:x} has no row");
            next = row.end;
            if row.source == Source::Code {
                continue;
            }
            let cell = |column: &str| {
                let mut pairs = text.split(' ').filter_map(|pair| pair.split_once('='));
                pairs.find(|pair| pair.0.eq_ignore_ascii_case(column)).map_or("u", |pair| pair.1)
            };
            assert_eq!(
                &Cells::from_iter(columns.iter().map(|column| cell(column))),
                cells,
                "at {start:x}"
            );
        }
        assert!(next >= end, "{next:x} has no row");
    }
    let from_cfi = rows.iter().filter(|row| row.source == Source::EhFrame);
    let bytes: u64 = from_cfi.map(|row| row.end - row.start).sum();
    let described: u64 = expected.iter().map(|row| row.1 - row.0).sum();
    assert!((bytes..bytes + 2048).contains(&described), "{bytes} of {described} bytes");
    artifact
}

#[test]
fn libc() {
    agrees("gcc -print-file-name=libc.so.6");
}

#[test]
fn dynamic_loader() {
    agrees("echo /lib64/ld-linux-x86-64.so.2");
}

#[test]
fn libstdcxx() {
    agrees("gcc -print-file-name=libstdc++.so.6");
}

#[test]
fn libcrypto() {
    agrees("gcc -print-file-name=libcrypto.so.3");
}

#[test]
fn cc1() {
    agrees("gcc -print-prog-name=cc1");
}

fn arm64_agrees_and_is_small(library: &str) {
    const ROOT: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/debian-arm64");
    const FETCH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/unwind/fetch-arm64");
    static FETCHED: LazyLock<bool> =
        LazyLock::new(|| Command::new(FETCH).arg(ROOT).status().is_ok_and(|s| s.success()));
    if !*FETCHED {
        return ehbpf_skip::skip(format_args!("{FETCH} failed"));
    }
    let find = format!("find '{ROOT}' -name {library}");
    let artifact = agrees(&find);
    let (bytes, rows) = (artifact.table().as_bytes().len() as u64, artifact.summary().rows);
    assert!(artifact.arch() == Arch::Aarch64 && bytes <= 3 * rows, "{bytes} bytes, {rows} rows");
    checked(&std::fs::read(BuildDir::with("empty", "").run(&find).trim()).unwrap());
}

#[test]
fn arm64_libc() {
    arm64_agrees_and_is_small("libc.so.6");
}

#[test]
fn arm64_libstdcxx() {
    arm64_agrees_and_is_small("libstdc++.so.6");
}

#[test]
fn arm64_libcrypto() {
    arm64_agrees_and_is_small("libcrypto.so.3");
}

//! jitdump files, written here and by node.

use std::fs::File;

use ehbpf_symbolize::JitDump;

use crate::workshop::{Workshop, describe, has_tool};

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn record(kind: u64, time: u64, fields: &[u64], rest: &[u8]) -> Vec<u8> {
    let size = (16 + 8 * fields.len() + rest.len()) as u64;
    [&words(&[size << 32 | kind, time]), &words(fields), rest].concat()
}

pub fn sample() -> Vec<u8> {
    let row = |address, line, file: &[u8]| [&words(&[address, line]), file].concat();
    let rows = [row(0x1000, 7, b"a.js\0"), row(0x1010, 9, b"\xff\0")].concat();
    [
        words(&[1 << 32 | 0x4a69_5444, 62 << 32 | 40, 0, 0, 0]),
        record(2, 100, &[0x1000, 2], &rows),
        record(0, 100, &[0, 0x1000, 0x1000, 0x20, 1], b"first\0code"),
        record(9, 150, &[], b"of a later version"),
        record(1, 200, &[0, 0x2000, 0x1000, 0x2000, 0x20, 1], b""),
        record(0, 300, &[0, 0x1008, 0x1008, 0x40, 2], b"second\0"),
        record(0, 400, &[0, 0x1008, 0x1008, 0x40, 3], b"third\0code"),
    ]
    .concat()
}

fn read(shop: &Workshop, name: &str) -> JitDump {
    JitDump::from_file(File::open(shop.path(name)).unwrap(), name).unwrap()
}

#[test]
fn names_follow_loads_moves_and_reuse() {
    let (shop, bytes) = (Workshop::new(), sample());
    std::fs::write(shop.path("whole"), &bytes).unwrap();
    let dump = read(&shop, "whole");
    for (address, time, expected) in [
        (0x1000, 99, ""),
        (0x1000, 100, "first a.js:7"),
        (0x1010, 199, "first a.js:9"),
        (0x1020, 199, ""),
        (0x1010, 250, ""),
        (0x2010, 199, ""),
        (0x2010, 250, "first a.js:9"),
        (0x1010, 399, "second"),
        (0x1010, u64::MAX, "third"),
    ] {
        assert_eq!(
            describe(dump.lookup(address, time).as_slice()),
            expected,
            "{address:#x} at {time}"
        );
    }

    std::fs::write(shop.path("growing"), &bytes[..bytes.len() - 3]).unwrap();
    assert_eq!(describe(read(&shop, "growing").lookup(0x1010, 500).as_slice()), "second");
}

#[test]
fn the_lines_of_llvm_start_after_an_elf_header() {
    let shop = Workshop::new();
    let rows = [(0x1040, 7), (0x1050, 9)].map(|(at, line)| [words(&[at, line]), b"a.c\0".into()]);
    let lines = record(2, 100, &[0x1000, 2], &rows.concat().concat());
    let code = record(0, 100, &[0, 0x1000, 0x1000, 0x20, 1], b"f\0");
    std::fs::write(shop.path("dump"), [&sample()[..40], &lines, &code].concat()).unwrap();
    let dump = read(&shop, "dump");
    let line = |address| dump.lookup(address, u64::MAX).unwrap().line;
    assert_eq!([0x1000, 0x100f, 0x1010].map(line), [7, 7, 9].map(Some));
}

#[test]
fn names_the_functions_of_node() {
    if !has_tool("node") {
        return;
    }
    let shop = Workshop::new();
    let run = |_| {
        let name = shop.run("rm -f jit-*.dump; node --perf-prof $SRC/hot.js; ls jit-*.dump");
        // The last load of the function: its address and size are just before its name.
        let bytes = std::fs::read(shop.path(name.trim())).unwrap();
        let star = bytes.windows(8).rposition(|window| window == b"*hotLoop").unwrap();
        let prefix = [&b"JS:"[..], b"LazyCompile:", b"Function:"]
            .into_iter()
            .find(|p| bytes[..star].ends_with(p));
        let (before, fields) = bytes.split_at(star - prefix.unwrap().len() - 24);
        let [start, size] =
            [0, 8].map(|at| u64::from_le_bytes(*fields[at..].first_chunk().unwrap()));
        // In some runs V8 writes stray bytes for the first line's path, so those are left out.
        let lines = before[..before.len() - 8].windows(8).rposition(|it| *it == fields[..8])?;
        let path = before[lines + 32..].split(|&byte| byte == 0).next()?;
        path.ends_with(b"hot.js").then_some((name, start, size))
    };
    let (name, start, size) = (0..30).find_map(run).expect("node never wrote the script's path");
    assert!(JitDump::is_marker(name.trim()));

    let dump = read(&shop, name.trim());
    let frames = Vec::from_iter(
        (start..start + size).map(|address| dump.lookup(address, u64::MAX).unwrap()),
    );
    assert!(frames.iter().all(|frame| frame.function.contains("hotLoop")));
    assert!(frames[0].file.as_ref().unwrap().ends_with("hot.js"));
    assert!(frames.iter().any(|frame| frame.line == Some(3)));
}

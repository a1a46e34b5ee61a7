//! Compares the parser with the Go runtime's own reading of its table.
//! `GO=/path/to/go` tests another toolchain.

use std::process::Command;

use ehbpf_gopclntab::PcLineTable;

/// Builds and runs the test program. Returns its binary, and what it printed.
fn build_and_run(flags: &[&str]) -> Option<(Vec<u8>, String)> {
    let directory = tempfile::tempdir().unwrap();
    let binary = directory.path().join("frames");
    let status = Command::new(std::env::var_os("GO").unwrap_or("go".into()))
        .arg("build")
        .args(flags)
        .arg("-o")
        .arg(&binary)
        .arg("tests/programs/frames.go")
        .status();
    let Ok(status) = status else {
        ehbpf_skip::skip("go is not installed");
        return None;
    };
    assert!(status.success());
    let output = Command::new(&binary).output().unwrap().stdout;
    let elf = std::fs::read(binary).unwrap();
    Some((elf, String::from_utf8(output).unwrap()))
}

fn assert_agrees(elf: &[u8], printed: &str) {
    let table = PcLineTable::parse(elf).unwrap().unwrap();
    let named = |name: &str| table.functions().find(|f| f.name() == name.as_bytes());
    let outer = named("main.outer").unwrap();
    let mut lines = printed.lines();
    let address = outer.start() + lines.next().unwrap().parse::<u64>().unwrap();
    let text = |bytes| std::str::from_utf8(bytes).unwrap();
    let frames = table.function_at(address).unwrap().frames_at(address);
    let frames = frames.iter().map(|frame| {
        let (file, line) = (text(frame.file.unwrap()), frame.line.unwrap());
        format!("{} {file} {line}", text(frame.name))
    });
    assert_eq!(frames.collect::<Vec<_>>(), lines.collect::<Vec<_>>());
    assert_eq!(outer.stack_heights().at(outer.start()), Some(0));
    assert_eq!(outer.stack_heights().at(address), Some(8));
    assert!(!outer.is_assembly() && !outer.is_top_frame() && !outer.writes_stack_pointer());
    assert!(named("runtime.goexit").unwrap().is_top_frame());
    assert!(named("runtime.systemstack").unwrap().writes_stack_pointer());
    let entry = u64::from_le_bytes(elf[24..32].try_into().unwrap());
    if let Some(function) = table.function_at(entry) {
        assert_eq!(text(function.name()), "_rt0_amd64_linux");
        assert_eq!(function.start(), entry);
    }
}

#[test]
fn agrees_with_the_runtime_however_it_is_linked() {
    for flags in [
        &["-ldflags=-s -w"][..],
        &["-buildmode=pie", "-ldflags=-s -w"],
        &["-buildmode=pie", "-ldflags=-s -w -linkmode=external"],
        &["-buildmode=pie", "-ldflags=-s -w -linkmode=external -extldflags=-fuse-ld=lld"],
    ] {
        let Some((mut elf, printed)) = build_and_run(flags) else {
            return;
        };
        assert_agrees(&elf, &printed);
        // Clears e_shoff, e_shnum and e_shstrndx.
        elf[40..48].fill(0);
        elf[60..64].fill(0);
        assert_agrees(&elf, &printed);
    }
}

#[test]
fn other_files_have_no_table() {
    let shell = std::fs::read("/bin/sh").unwrap();
    assert!(PcLineTable::parse(&shell).unwrap().is_none());
    assert!(PcLineTable::parse(b"not ELF").unwrap().is_none());
}

#[test]
fn corruption_gives_ordered_functions_or_an_error() {
    let Some((elf, _)) = build_and_run(&["-ldflags=-s -w"]) else {
        return;
    };
    let is_header = |bytes: &[u8]| matches!(bytes, [0xf0 | 0xf1, 255, 255, 255, 0, 0, 1, 8]);
    let header = elf.chunks(8).position(is_header).unwrap() * 8;
    let mut seed = 1u64;
    let mut random = move || {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
        (seed >> 33) as usize
    };
    let mut refused = 0;
    for round in 0..72 {
        let mut elf = elf.clone();
        elf[header + round] = random() as u8;
        for _ in 0..5000 {
            let index = header + 72 + random() % (elf.len() - header - 72);
            elf[index] = random() as u8;
        }
        let Ok(Some(table)) = PcLineTable::parse(&elf) else {
            refused += 1;
            continue;
        };
        let mut end = 0;
        for function in table.functions() {
            assert!(end <= function.start() && function.start() < function.end());
            end = function.end();
            assert!(function.stack_heights().all(|(range, _)| range.end <= end));
            assert!(!function.frames_at(function.start().midpoint(end)).is_empty());
        }
    }
    assert!((1..72).contains(&refused));
}

//! Finding the CFI in files of every layout, and refusing the rest by name.

use ehbpf_compiler::elf::{Headers, Image};
use ehbpf_compiler::{Artifact, Source, check, compile, compile_from};

use super::handmade::{CODE, EhFrame};
use super::toolchain::{BuildDir, cfi_rows, checked};

const PROGRAM: &str = "
    #include <stdio.h>
    __attribute__((noinline)) int twice(int n) { return printf(\"%d\", n) * 2; }
    int main(int n, char **v) { return twice(n) + 1; }";

fn without_sections(mut elf: Vec<u8>) -> Vec<u8> {
    elf[0x28..0x30].fill(0);
    elf[0x3c..0x40].fill(0);
    elf
}

fn rows_from(artifact: &Artifact, source: Source) -> usize {
    artifact.rows().filter(|row| row.source == source).count()
}

#[test]
fn eh_frame_is_found_without_section_headers() {
    let build_dir = BuildDir::with("p.c", PROGRAM);
    build_dir.run("gcc -O2 p.c -o dynamic; gcc -O2 -static -Wl,--no-eh-frame-hdr p.c -o static");
    for (name, has_header) in [("dynamic", true), ("static", false)] {
        let elf = build_dir.read(name);
        assert_eq!(Headers::read(&&elf[..]).unwrap().eh_frame_hdr.is_some(), has_header);
        let rows = cfi_rows(&checked(&elf));
        assert!(rows.lines().count() > 5);
        assert!(cfi_rows(&checked(&without_sections(elf))) == rows, "{name}");
    }
}

#[test]
fn the_search_table_leads_past_a_bad_length() {
    let build_dir = BuildDir::with("p.c", PROGRAM);
    build_dir.run("gcc -O2 p.c -o p");
    let mut elf = build_dir.read("p");
    let fdes = compile(&elf).unwrap().summary().fdes;
    let cie = Image::open(&&elf[..]).unwrap().section(".eh_frame").unwrap().offset as usize;
    let first_fde = cie + 4 + usize::from(elf[cie]);
    elf[first_fde + 3] = 0x7f;
    assert_eq!(compile(&elf).unwrap().summary().fdes, fdes - 1);
}

#[test]
fn debug_frame_fills_the_gaps() {
    let build_dir = BuildDir::with("p.c", PROGRAM);
    build_dir.run(
        "gcc -O2 -g -fno-asynchronous-unwind-tables p.c -o plain
        for kind in zlib zlib-gnu zstd; do objcopy --compress-debug-sections=$kind plain $kind; done
        objcopy --only-keep-debug zlib debug; strip plain -o stripped",
    );
    let plain = checked(&build_dir.read("plain"));
    assert!(rows_from(&plain, Source::DebugFrame) >= 4 && rows_from(&plain, Source::EhFrame) >= 2);
    assert!(
        plain
            .rows()
            .any(|row| row.display(plain.arch()).to_string().ends_with(" source=debug_frame"))
    );
    for name in ["zlib", "zlib-gnu", "zstd"] {
        assert_eq!(cfi_rows(&checked(&build_dir.read(name))), cfi_rows(&plain), "{name}");
    }

    let (stripped, debug) = (&build_dir.read("stripped")[..], &build_dir.read("debug")[..]);
    let (alone, helped) = (checked(stripped), compile_from(&stripped, Some(&debug)).unwrap());
    assert_eq!(rows_from(&alone, Source::DebugFrame), 0);
    assert_eq!(cfi_rows(&helped), cfi_rows(&plain));
    assert_eq!(check(&helped, &stripped, Some(&debug)).unwrap().findings, []);
    assert!(
        helped.matches(&stripped, Some(&debug)).unwrap()
            && helped.matches(&stripped, None).unwrap()
    );
    assert!(!alone.matches(&stripped, Some(&debug)).unwrap());
}

/// With 64 KiB pages, all the segments of a small file begin in its first page.
#[test]
fn a_mapping_is_placed_with_pages_of_any_size() {
    let build_dir = BuildDir::with("p.c", PROGRAM);
    build_dir.run("ln -s \"$(command -v ld.lld)\" .; aarch64-linux-gnu-gcc -c -fPIE p.c");
    for flags in ["", "-no-pie", "-Wl,-z,separate-code", "-fuse-ld=gold", "-fuse-ld=lld"] {
        build_dir.run(&format!("aarch64-linux-gnu-gcc -B. p.o {flags} -o p"));
        let headers = Headers::read(&std::fs::File::open(build_dir.path("p")).unwrap()).unwrap();
        let code = headers.segments.iter().find(|segment| segment.executable).unwrap();
        for size in ehbpf_elf::PAGE_SIZES {
            let page = code.offset / size * size;
            let len = (code.offset + code.size).next_multiple_of(size) - page;
            let start = code.address / size * size;
            assert_eq!(headers.mapping_address(page, len), Some(start), "{flags}, {size}");
        }
    }
}

#[test]
fn a_mapping_is_placed_by_its_code() {
    let build_dir = BuildDir::with("p.c", PROGRAM);
    for flags in [
        "",
        "-no-pie",
        "-Wl,-z,noseparate-code",
        "-fuse-ld=gold",
        "-fuse-ld=lld",
        "-fuse-ld=lld -no-pie",
    ] {
        build_dir.run(&format!("gcc p.c -Wl,--build-id=0x01020304 {flags} -o p"));
        let headers = Headers::read(&std::fs::File::open(build_dir.path("p")).unwrap()).unwrap();
        assert_eq!(headers.build_id, Some(vec![1, 2, 3, 4]));
        let code = headers.segments.iter().find(|segment| segment.executable).unwrap();
        let page = code.offset & !0xfff;
        let len = (code.offset + code.size).next_multiple_of(0x1000) - page;
        assert_eq!(headers.mapping_address(page, len), Some(code.address & !0xfff), "{flags}");
        assert_eq!(headers.address_of(code.offset + 1), Some(code.address + 1));
    }
}

#[test]
fn refusals_say_why() {
    let good = EhFrame::new().fde(CODE, 8, &[]).elf();
    let refusal = |elf: &[u8]| compile(elf).unwrap_err().to_string();
    let patched = |at: usize, byte: u8| {
        let mut elf = good.clone();
        elf[at] = byte;
        refusal(&elf)
    };
    assert_eq!(refusal(b""), "not an ELF file");
    assert_eq!(refusal(b"#!/bin/sh\n"), "not an ELF file");
    assert_eq!(refusal(&good[..20]), "truncated: the file ends before the end of its ELF header");
    assert_eq!(refusal(&good[..0x800]), "truncated: the file ends before the end of its code");
    assert_eq!(patched(18, 243), "built for RISC-V; only x86-64 and aarch64 are supported");
    assert_eq!(patched(18, 3), "built for 32-bit x86; only x86-64 and aarch64 are supported");
    assert_eq!(
        patched(4, 1),
        "built for x32 (32-bit pointers); only x86-64 and aarch64 are supported"
    );
    assert_eq!(patched(16, 1), "an object file, not an executable or a shared library");
}

//! Files that the system's linker made, with and without their section headers.

use std::process::Command;

use ehbpf_elf::{Elf, abi};

fn link(flags: &str) -> Vec<u8> {
    let directory = tempfile::tempdir().unwrap();
    let script = format!(
        "echo 'int puts(const char *); int main() {{ return puts(\"a\"); }}' >a.c
         echo 'V1 {{ global: main; local: *; }};' >versions; cc a.c -o out {flags}"
    );
    let status = Command::new("sh").args(["-ec", &script]).current_dir(&directory).status();
    assert!(status.unwrap().success());
    std::fs::read(directory.path().join("out")).unwrap()
}

fn without_sections(mut bytes: Vec<u8>) -> Vec<u8> {
    // `e_shoff`, and then `e_shnum` and `e_shstrndx`.
    bytes[40..48].fill(0);
    bytes[60..64].fill(0);
    bytes
}

/// Returns the name and the version index of each dynamic symbol.
fn dynamic_symbols(bytes: &[u8]) -> Vec<(String, u16)> {
    let (symbols, mut all) = (Elf::parse(bytes).unwrap().dynamic_symbols().unwrap(), Vec::new());
    let visit = |symbol, version: abi::VersymIndex| {
        all.push((symbols.name(&symbol).unwrap(), version.0));
    };
    symbols.for_each_versioned(visit).unwrap();
    all
}

#[test]
fn dynamic_symbols_and_plt_relocations_need_no_sections() {
    for style in ["gnu", "sysv"] {
        let bytes =
            link(&format!("-shared -fPIC -Wl,--hash-style={style},--version-script=versions"));
        let symbols = dynamic_symbols(&bytes);
        let (_, version) = symbols.iter().find(|(name, _)| name == "main").unwrap();
        assert_eq!(Elf::parse(&bytes[..]).unwrap().version_names().unwrap()[version], "V1");

        let bare = without_sections(bytes);
        assert_eq!(dynamic_symbols(&bare), symbols, "{style}");
        let mut imports = Vec::new();
        let elf = Elf::parse(&bare[..]).unwrap();
        elf.dynamic_relocations(|used| imports.push(&*symbols[used.symbol as usize].0)).unwrap();
        assert!(imports.contains(&"puts"), "{imports:?}");
    }
}

#[test]
fn a_program_names_its_interpreter_and_its_libraries() {
    let bytes =
        without_sections(link("-Wl,--dynamic-linker=/my/ld.so,--enable-new-dtags,-rpath,/a:/b"));
    let elf = Elf::parse(&bytes[..]).unwrap();
    let dynamic = elf.dynamic_section().unwrap();
    let string = |tag| elf.dynamic_string(&dynamic, dynamic.value(tag).unwrap()).unwrap();
    assert_eq!(elf.interpreter().unwrap(), b"/my/ld.so");
    assert!(string(abi::DT_NEEDED).starts_with(b"libc."));
    assert_eq!(string(abi::DT_RUNPATH), b"/a:/b");
}

//! The limits of the symbolizer. A part of a file that exceeds one loses only its own names.

use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::Command;

use ehbpf_symbolize::{JitDump, PerfMap};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use object::elf::{self, SectionFlags};

use super::Input;
use super::handmade::{CODE, EhFrame, uleb};

const SYMBOLIZE: &str = "symbolize input 1000";
const SYMBOLS: &str = "symbols --ranges input -o output";
const NO_FLAGS: SectionFlags = SectionFlags(0);
/// The abbreviations of a unit, a function and an inlined call, each with children, `low_pc` and a
/// one-byte `high_pc`.
const ABBREVIATIONS: &[u8] = b"\x01\x11\x01\x11\x01\x12\x0b\0\0\
    \x02\x2e\x01\x11\x01\x12\x0b\x03\x08\0\0\x03\x1d\x01\x11\x01\x12\x0b\x03\x08\0\0";

fn entry(abbreviation: u8, rest: &[u8]) -> Vec<u8> {
    [&[abbreviation][..], &CODE.to_le_bytes(), &[16], rest].concat()
}

fn unit(entries: &[u8]) -> Vec<u8> {
    [&(7 + entries.len() as u32).to_le_bytes()[..], &[4, 0, 0, 0, 0, 0, 8], entries].concat()
}

fn with_section(file: EhFrame, (name, bytes): (&'static str, Vec<u8>)) -> EhFrame {
    file.section(name, elf::SHT_PROGBITS, NO_FLAGS, bytes)
}

fn with_dwarf(sections: Vec<(&'static str, Vec<u8>)>) -> Input {
    Input::of(&sections.into_iter().fold(EhFrame::new(), with_section).elf())
}

fn with_units(abbreviations: &[u8], units: Vec<u8>) -> Input {
    with_dwarf(vec![(".debug_abbrev", abbreviations.into()), (".debug_info", units)])
}

#[test]
fn inline_depth() {
    let nested = |frames: usize| {
        let entries = [entry(1, b""), entry(2, b"f\0"), entry(3, b"g\0").repeat(frames - 1)];
        with_units(ABBREVIATIONS, unit(&entries.concat()))
    };
    assert_eq!(nested(1024).run(SYMBOLIZE).1.lines().count(), 1024);
    nested(1 << 20).says(SYMBOLIZE, 0, "nested more than 1024 deep");

    let column = |key: u8| [vec![key], uleb(1 << 20), vec![0; 1 << 20]].concat();
    let pad = [vec![0x08, 1], column(0x12), column(0x1a), column(0x22)].concat();
    let symbfile = [&b"symbfile\0\x01"[..], &uleb(pad.len() as u64), &[3], &pad].concat();
    Input::of(&symbfile).says(SYMBOLIZE, 1, "more than 1024 frames");
}

#[test]
fn name_length() {
    let name = [vec![b'x'; 1 << 20], vec![0]].concat();
    let symbol = [1 | 0x12 << 32 | 1 << 48, CODE, 16].map(u64::to_le_bytes).concat();
    let file = EhFrame::new().section(".symtab", elf::SHT_SYMTAB, NO_FLAGS, symbol);
    let file = file.section(".strtab", elf::SHT_STRTAB, NO_FLAGS, name.clone());
    let in_dwarf = with_units(ABBREVIATIONS, unit(&[entry(1, b""), entry(2, &name)].concat()));
    for input in [Input::of(&file.elf()), in_dwarf] {
        assert!(input.run(SYMBOLIZE) == (0, format!("0x1000 {}…\n", "x".repeat(64 << 10))));
    }
}

#[test]
fn decompressed_size() {
    const SIZE: u64 = 500 << 20;
    // A Zstandard frame of blocks that each repeat one byte.
    let frame = [&b"\x28\xb5\x2f\xfd\0\x38"[..], &b"\x02\0\x10\0".repeat((SIZE >> 17) as usize)];
    let header = [2, SIZE, 1].map(u64::to_le_bytes).concat();
    let bomb = |name| {
        let bytes = [header.clone(), frame.concat()].concat();
        Input::of(
            &EhFrame::new().section(name, elf::SHT_PROGBITS, elf::SHF_COMPRESSED, bytes).elf(),
        )
    };
    bomb(".debug_info").says(SYMBOLIZE, 0, "expands over 256 times");
    bomb(".debug_frame").says("check input", 1, "its decompressed section is over the limit");

    let mut zlib =
        ZlibEncoder::new([&b"ZLIB"[..], &SIZE.to_be_bytes()].concat(), Compression::fast());
    zlib.write_all(&[0; 4096]).unwrap();
    with_dwarf(vec![(".zdebug_info", zlib.finish().unwrap())]).says(SYMBOLIZE, 0, "expands over");
}

#[test]
fn tables_that_many_entries_share() {
    const CAUSE: &str = "the same long table over and over";
    let more = (4..100_000).flat_map(|code| [uleb(code), vec![0x24, 0, 0, 0]].concat());
    let abbreviations = Vec::from_iter(ABBREVIATIONS.iter().copied().chain(more));
    with_units(&abbreviations, unit(&entry(1, b"")).repeat(10_000)).says(SYMBOLIZE, 0, CAUSE);

    // With `.debug_aranges`, no pass over the units comes first.
    let root = |at: u64| unit(&[&[1][..], &(CODE + 2 * at).to_le_bytes(), &[2]].concat());
    let arange = |at: u64| {
        let header =
            [&b"\x2c\0\0\0\x02\0"[..], &(21 * at as u32).to_le_bytes(), &[8, 0, 0, 0, 0, 0]];
        [header.concat(), [CODE + 2 * at, 2, 0, 0].map(u64::to_le_bytes).concat()].concat()
    };
    let [units, aranges] =
        [&root as &dyn Fn(_) -> _, &arange].map(|f| (0..10_000).flat_map(f).collect());
    let sections =
        [(".debug_abbrev", abbreviations), (".debug_info", units), (".debug_aranges", aranges)];
    let file = sections.into_iter().fold(EhFrame::new(), with_section);
    Input::of(&file.elf_with(&[CODE], 20_000)).says(SYMBOLS, 0, CAUSE);

    // Each function takes its name from one of two units in turn, and those are too large to be
    // cached.
    let more = (5..300_000).flat_map(|code| [uleb(code), vec![0x24, 0, 0, 0]].concat());
    let own = b"\x01\x11\x01\x11\x01\x12\x06\0\0\x04\x2e\0\x11\x01\x12\x0b\x31\x10\0\0";
    let abbreviations = Vec::from_iter(own.iter().copied().chain(more));
    let root = [&[1][..], &CODE.to_le_bytes(), &20_000u32.to_le_bytes()].concat();
    let function = |at: u64, origin: usize| {
        [&[4][..], &(CODE + 2 * at).to_le_bytes(), &[2], &(origin as u32).to_le_bytes()].concat()
    };
    let other = unit(&[&[1][..], &[0; 12], &b"\x05".repeat(10_000)].concat());
    let functions =
        (0..10_000).flat_map(|at| function(at, at as usize % 2 * other.len() + 24 + at as usize));
    let units =
        [other.repeat(2), unit(&Vec::from_iter(root.into_iter().chain(functions)))].concat();
    let sections = [(".debug_abbrev", abbreviations), (".debug_info", units)];
    let file = sections.into_iter().fold(EhFrame::new(), with_section);
    Input::of(&file.elf_with(&[CODE], 20_000)).says(SYMBOLS, 0, CAUSE);

    // Each function's list is a long run of empty ranges.
    let abbreviations = [ABBREVIATIONS, b"\x04\x2e\0\x55\x17\0\0"].concat();
    let functions = unit(&[entry(1, b""), b"\x04\0\0\0\0".repeat(100_000)].concat());
    let ranges = [[1u64; 2].map(u64::to_le_bytes).concat().repeat(50_000), vec![0; 16]].concat();
    let sections =
        [(".debug_abbrev", abbreviations), (".debug_info", functions), (".debug_ranges", ranges)];
    with_dwarf(sections.into()).says(SYMBOLIZE, 0, CAUSE);

    // Each unit has two bytes of code, and all share one line table.
    let abbreviations = b"\x01\x11\0\x11\x01\x12\x0b\x10\x17\0\0\0".to_vec();
    let root =
        |at: u64| unit(&[&[1][..], &(CODE + 2 * at).to_le_bytes(), &[2, 0, 0, 0, 0]].concat());
    let program = [&b"\x04\0\x08\0\0\0\x01\x01\x01\0\x01\x01\0\0"[..], &vec![1; 1 << 18]].concat();
    let lines = [&(program.len() as u32).to_le_bytes()[..], &program].concat();
    let units = (0..20_000).flat_map(root).collect();
    let sections =
        [(".debug_abbrev", abbreviations), (".debug_info", units), (".debug_line", lines)];
    let file = sections.into_iter().fold(EhFrame::new(), with_section);
    Input::of(&file.elf_with(&[CODE], 40_000)).says(SYMBOLS, 0, CAUSE);

    let flags = [ABBREVIATIONS, b"\x04\x24\0", &b"\x3f\x19".repeat(200_000), b"\0\0"].concat();
    let types = unit(&[entry(1, b""), vec![4; 1 << 20]].concat());
    with_units(&flags, types).says(SYMBOLIZE, 0, "more than 256 attributes");
}

#[test]
fn the_size_of_a_file_of_names() {
    let input = Input::of(b"symbfile\0\x01").grown_to((4 << 30) + 1);
    input.says(SYMBOLIZE, 1, "larger than 4 GiB");
    // The command reads these files only for a running process, so the library is called directly.
    let open = || input.file.try_clone().unwrap();
    let errors =
        [PerfMap::from_file(open(), "input").err(), JitDump::from_file(open(), "input").err()];
    assert_eq!(errors.map(|error| error.unwrap().to_string()), ["input: larger than 4 GiB"; 2]);
}

#[test]
fn a_symbfiles_record_and_its_names() {
    let record = [&b"symbfile\0\x01"[..], &uleb(1 << 30), &[2]].concat();
    Input::of(&record).grown_to(2 << 30).says(SYMBOLIZE, 1, "longer than 16 MiB");

    // Each record is a range whose name is a hole in the file.
    const NAME: u64 = 60_000;
    let name = [&[0x08, 2, 0x10, 1, 0x1a][..], &uleb(NAME)].concat();
    let head = [uleb(name.len() as u64 + NAME), vec![2], name].concat();
    let input = Input { mebibytes: 1536, ..Input::of(b"symbfile\0\x01") };
    let mut end = 10;
    for number in 0..10_000 {
        let bytes = [&head[..], number.to_string().as_bytes()].concat();
        input.file.write_all_at(&bytes, end).unwrap();
        end += head.len() as u64 + NAME;
    }
    input.grown_to(end).says(SYMBOLIZE, 1, "more than 512 MiB of names");
}

#[test]
fn the_ranges_of_a_unit() {
    let abbreviations = [ABBREVIATIONS, b"\x04\x2e\0\x55\x17\0\0"].concat();
    // DWARF 5, where a range takes three bytes.
    let entries = [entry(1, b""), b"\x04\0\0\0\0".into()].concat();
    let length = (8 + entries.len() as u32).to_le_bytes();
    let units = [&length[..], b"\x05\0\x01\x08\0\0\0\0", &entries].concat();
    let ranges = [b"\x04\x01\x02".repeat((1 << 23) + 1), vec![0]].concat();
    let sections =
        [(".debug_abbrev", abbreviations), (".debug_info", units), (".debug_rnglists", ranges)];
    with_dwarf(sections.into()).says(SYMBOLIZE, 0, "ranges");
}

#[test]
fn mini_debug_info() {
    let packed = Command::new("sh").args(["-c", "head -c 64M /dev/zero | xz -0"]).output().unwrap();
    assert!(packed.status.success());
    with_dwarf(vec![(".gnu_debugdata", packed.stdout)]).says(
        SYMBOLIZE,
        0,
        "it expands to more than",
    );
}

#[test]
fn a_sparse_debug_file_is_not_read_for_its_crc() {
    let input = with_dwarf(vec![(".gnu_debuglink", b"input.debug\0\0\0\0\0".into())]);
    let debug = Input::of(&EhFrame::new().elf()).grown_to(15 << 30);
    let [from, to] =
        [debug.directory.path().join("input"), input.directory.path().join("input.debug")];
    std::fs::rename(from, to).unwrap();
    input.says(SYMBOLIZE, 0, "too sparse");
}

#[test]
fn inline_depth_in_go() {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../fuzz/seeds/go.S").as_ref();
    let options = ["-DDEEP", "-Wl,-Ttext=0x500000"];
    let Some(input) = Input::assembled("x86_64", &options, source) else { return };
    let frames = |address: &str| input.run(&format!("symbolize input {address}")).1.lines().count();
    assert_eq!([frames("500084"), frames("500400")], [102, 257]);
}

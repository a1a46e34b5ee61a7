//! What a running program tells a profiler: its probes, its mappings and its generated code.

use ehbpf::fuzzing::{exits_and_types, function_sites, needed_files};
use ehbpf::probe::ProbedFile;
use ehbpf::probe::usdt::Notes;
use ehbpf_runtime::layout::Spec;
use ehbpf_symbolize::{JitDump, Options, PerfMap, Root};
use tempfile::TempDir;

use super::{file_of, texts};
use crate::Target;

/// The addresses that the seeds use, and the ends of the address space.
const ADDRESSES: [u64; 7] = [0, 0x1000, 0x1010, 0x1040, 0x2010, 1 << 63, u64::MAX];

/// Reads a binary's USDT notes, functions and needed libraries, as is done before it runs.
pub const PROBES: Target = Target {
    name: "probes",
    seeds: |binaries| binaries.named(&["usdt-", "ifunc-"]),
    run: |elf| {
        let Some(file) = probed(elf) else { return false };
        let found = needed_files(file_of(elf)) * function_sites(&file) > 0;
        let options = Options::default();
        let Ok(notes) = Notes::read(&file, &options) else { return found };
        let arguments = notes.sites.iter().filter_map(|site| notes.arguments(site).ok());
        arguments.map(|arguments| Spec::new(&arguments)).fold(found, |_, _| true)
    },
};

/// Finds the places to probe in a binary for a uretprobe, and the types for a weight.
pub const CALLS: Target = Target {
    name: "calls",
    seeds: |binaries| binaries.named(&["calls-", "debug-dwarf", "ifunc-"]),
    run: |elf| probed(elf).is_some_and(|file| exits_and_types(&file) > 0),
};

fn probed(elf: &[u8]) -> Option<ProbedFile> {
    thread_local!(static EMPTY: TempDir = TempDir::new().unwrap());
    let root = EMPTY.with(|folder| Root::open(folder.path())).unwrap();
    ProbedFile::new(file_of(elf), "/input".into(), &root).ok()
}

pub const MAPS: Target = Target {
    name: "maps",
    seeds: |_| {
        texts(&["400000-401000 r--p 00000000 fe:01 12   /bin/a\n\
            401000-403000 r-xp 00001000 103:0a 12      /two  spaces/a (deleted)\n\
            7f00-8000 rwxp 00000000 00:00 0 \n\
            8000-402000 rwxp 00000000 00:00 0 \n\
            ffffffffff600000-ffffffffff601000 --xp 00000000 00:00 0    [vdso]\n"])
    },
    run: |text| {
        let mappings = ehbpf::fuzzing::mappings(text);
        assert!(mappings.iter().all(|addresses| !addresses.is_empty()));
        assert!(mappings.is_sorted_by(|a, b| a.end <= b.start));
        !mappings.is_empty()
    },
};

pub const PERF_MAP: Target = Target {
    name: "perf-map",
    seeds: |_| {
        texts(&["\u{feff}1000 100 JS:*old one\r\n\n0x1040  0X10\tnew\n2000 20 last\n3000 1"])
    },
    run: |text| {
        let Ok(map) = PerfMap::from_file(file_of(text), "input") else { return false };
        ADDRESSES.into_iter().filter_map(|address| map.lookup(address)).count() > 0
    },
};

pub const JITDUMP: Target = Target {
    name: "jitdump",
    seeds: |_| {
        vec![
            jitdump(u32::to_le_bytes, u64::to_le_bytes),
            jitdump(u32::to_be_bytes, u64::to_be_bytes),
        ]
    },
    run: |input| {
        let Ok(dump) = JitDump::from_file(file_of(input), "input") else { return false };
        let at = |time| ADDRESSES.map(|address| dump.lookup(address, time));
        [0, 100, 250, u64::MAX].into_iter().flat_map(at).flatten().count() > 0
    },
};

/// Builds a jitdump file with a line table, its code, and a move of that code.
fn jitdump(half: fn(u32) -> [u8; 4], word: fn(u64) -> [u8; 8]) -> Vec<u8> {
    let record = |kind, time, fields: &[u64], rest: &[u8]| {
        let body = Vec::from_iter(fields.iter().flat_map(|&n| word(n)).chain(rest.iter().copied()));
        [&half(kind)[..], &half(16 + body.len() as u32), &word(time), &body].concat()
    };
    let row = |address, line, file| [&word(address)[..], &half(line), &half(0), file].concat();
    [
        [0x4a69_5444, 1, 40, 62, 0, 0, 0, 0, 0, 0].map(half).concat(),
        record(
            2,
            100,
            &[0x1000, 2],
            &[row(0x1000, 7, b"a.js\0"), row(0x1010, 9, b"\xff\0")].concat(),
        ),
        record(0, 100, &[0, 0x1000, 0x1000, 0x20, 1], b"first\0code"),
        record(1, 200, &[0, 0x2000, 0x1000, 0x2000, 0x20, 1], b""),
    ]
    .concat()
}

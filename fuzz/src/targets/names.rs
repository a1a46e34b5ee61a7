//! From an address to its names, by each source that a binary has.

use std::fs;

use ehbpf_gopclntab::PcLineTable;
use ehbpf_symbolize::{Binary, Options, Records, Root, Symbfile, Symbolizer, demangle};
use tempfile::TempDir;

use super::texts;
use crate::Target;

/// Whatever follows this marker in an input is used as the binary's debug file, `.dwo` file and
/// `.dwp` package.
const COMPANION: &[u8] = b"\0the companion\0";
/// A damaged binary may claim gigabytes of code, each byte with its own line.
const SWEPT_RANGES: usize = 4096;
const SYMBFILE_BYTES: usize = 1 << 20;

pub const GOPCLNTAB: Target = Target {
    name: "gopclntab",
    seeds: |binaries| binaries.named(&["go-"]),
    run: |elf| {
        let Ok(Some(table)) = PcLineTable::parse(elf) else { return false };
        let (mut end, mut has_inlined) = (0, false);
        for function in table.functions().take(64) {
            assert!(end <= function.start() && function.start() < function.end());
            end = function.end();
            let _ = (function.is_top_frame(), table.function_at(end));
            for (range, _) in function.stack_heights().chain(function.lines()).take(16) {
                assert!(function.start() <= range.start && range.end <= end);
                has_inlined |= function.frames_at(range.start).len() > 1;
            }
        }
        has_inlined
    },
};

pub const SYMBOLIZE: Target = Target {
    name: "symbolize",
    seeds: |binaries| {
        let mut seeds = binaries.named(&["debug-", "go-", "names-"]);
        for pair in ["dwo4-", "dwo5-", "dwp-", "dwz-", "link-"] {
            seeds.push(binaries.named(&[pair]).join(COMPANION));
        }
        seeds
    },
    run: |input| {
        let Some(binary) = open(input) else { return false };
        let options = Options::default();
        binary.symbols(&options);
        let mut symbolizer = Symbolizer::new(binary, &options);
        let mut starts = Vec::new();
        let swept = symbolizer.ranges(|range| {
            starts.push(range.address);
            if starts.len() < SWEPT_RANGES { Ok(()) } else { Err(()) }
        });
        symbolizer.compact();
        for &address in starts.iter().take(64).chain(&[0, 0x1000, u64::MAX]) {
            symbolizer.function_start(address);
            assert!(symbolizer.lookup(address).last().is_none_or(|frame| !frame.inlined));
        }
        // Any symbfile that we write must be readable.
        for records in [Records::Ranges, Records::ReturnPads].into_iter().filter(|_| swept.is_ok())
        {
            if let Some(written) = symbfile(&mut symbolizer, records) {
                Symbfile::from_reader(&written[..], "written").unwrap();
            }
        }
        !starts.is_empty()
    },
};

pub const FUNCTIONS: Target = Target {
    name: "functions",
    seeds: |binaries| binaries.named(&["functions-"]),
    run: |input| {
        let Some(binary) = open(input) else { return false };
        let offsets = (0..input.len() as u64).step_by(input.len() / 256 + 1);
        let addresses = Vec::from_iter(offsets.filter_map(|at| binary.address_of_offset(at)));
        let mut symbolizer = Symbolizer::new(binary, &Options::default());
        let mut has_found = false;
        for address in addresses {
            let start = symbolizer.function_start_from_code(address);
            assert!(start <= Some(address));
            has_found |= start.is_some();
            symbolizer.lookup(address);
        }
        has_found
    },
};

pub const DEMANGLE: Target = Target {
    name: "demangle",
    seeds: |_| {
        texts(&[
            "_ZNK1a4GridIdLi3EEclEv",
            "_ZZZ1fiENKUlvE_clEvENKUlcE_clEc.isra.0",
            "_ZZ1fIiEDTcl1gfp_EET_ENKUlOT_E0_clIM1AKFivOERA3_iXadL_Z1giEEEEDaS0_",
            "_ZN1AcvPT_IcEEv",
            "_Z4callIZ1fI1AEv1NIXsrNT_2inE1nEE1B1C1DEUlS5_PS6_E_EvT_",
            "_ZTch0_v0_n32_N1D5cloneEv",
            "_ZN1a2eqIcEEN1b9enable_ifIXsrSt9__is_charIT_E7__valueEbE4typeEv",
            "_ZN5chain4main17h0123456789abcdefE.llvm.77",
            "_RINvCs1234_5chain4mainRShEB2_",
            "free@@GLIBC_2.2.5",
        ])
    },
    run: |input| {
        let symbol = String::from_utf8_lossy(input);
        demangle(&symbol) != symbol
    },
};

pub const SYMBFILE: Target = Target {
    name: "symbfile",
    seeds: |binaries| {
        let both = |elf: &Vec<u8>| {
            let mut symbolizer = Symbolizer::new(open(elf).unwrap(), &Options::default());
            [Records::Ranges, Records::ReturnPads].map(|kind| symbfile(&mut symbolizer, kind))
        };
        binaries.named(&["debug-dwarf"]).iter().flat_map(both).flatten().collect()
    },
    run: |input| {
        let Ok(file) = Symbfile::from_reader(input, "input") else { return false };
        // The seeds' code is in this range.
        let addresses = (0..0x1000).chain([u64::MAX]);
        addresses.filter(|&address| !file.lookup(address).is_empty()).count() > 0
    },
};

/// Opens the input with a temporary folder as the root, so that paths in it can't reach any other
/// file.
fn open(input: &[u8]) -> Option<Binary> {
    thread_local!(static FOLDER: TempDir = TempDir::new().unwrap());
    let folder = FOLDER.with(|folder| folder.path().to_owned());
    let at = memchr::memmem::find(input, COMPANION);
    for path in ["input.dwo", "input.dwp", "input.debug"].map(|name| folder.join(name)) {
        match at {
            Some(at) => fs::write(path, &input[at + COMPANION.len()..]).unwrap(),
            None => drop(fs::remove_file(path)),
        }
    }
    let binary = Binary::from_bytes(&input[..at.unwrap_or(input.len())], "/input").ok()?;
    Some(binary.in_root(&Root::open(folder).unwrap()))
}

fn symbfile(symbolizer: &mut Symbolizer, records: Records) -> Option<Vec<u8>> {
    let mut bytes = vec![0; SYMBFILE_BYTES];
    let mut rest = &mut bytes[..];
    symbolizer.write_symbfile(records, &mut rest).ok()?;
    let written = SYMBFILE_BYTES - rest.len();
    bytes.truncate(written);
    Some(bytes)
}

//! A binary's function symbols, read without the symbolizer's help.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use ehbpf_symbolize::{Binary, Options, demangle};
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSymbol, SymbolKind};

/// The size and the names of the function at each address.
pub struct Functions(BTreeMap<u64, (u64, Vec<String>)>);

impl Functions {
    pub fn read(binary: &Path) -> Result<Self> {
        let mut files = [std::fs::read(binary)?, Vec::new()];
        if let Some(mut debug_file) = Binary::open(binary)?.debug_file(&Options::default()) {
            debug_file.read_to_end(&mut files[1])?;
        }
        let mut functions = BTreeMap::<_, (u64, Vec<_>)>::new();
        for bytes in files.iter().filter(|bytes| !bytes.is_empty()) {
            let elf = ElfFile64::<Endianness>::parse(bytes.as_slice())?;
            for symbol in elf.symbols().chain(elf.dynamic_symbols()) {
                if symbol.kind() == SymbolKind::Text && symbol.size() > 0 && symbol.address() > 0 {
                    let (size, names) = functions.entry(symbol.address()).or_default();
                    *size = symbol.size().max(*size);
                    names.push(demangle(symbol.name()?).into_owned());
                }
            }
        }
        ensure!(!functions.is_empty(), "{} has no symbols", binary.display());
        Ok(Self(functions))
    }

    /// Picks addresses uniformly from the functions' bytes, with a fixed seed.
    pub fn random_addresses(&self, count: usize) -> Vec<u64> {
        let mut total = 0;
        let ends = Vec::from_iter(self.0.iter().map(|(start, (size, _))| {
            total += size;
            (total, start + size)
        }));
        let mut state = 1u64;
        let draw = || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let byte = (state >> 24) % total;
            let (bytes_before_end, end) = ends[ends.partition_point(|&(bytes, _)| bytes <= byte)];
            end - (bytes_before_end - byte)
        };
        std::iter::repeat_with(draw).take(count).collect()
    }

    pub fn is_name_at(&self, address: u64, name: &str) -> bool {
        let function = self.0.range(..=address).next_back();
        function.is_some_and(|(_, (_, names))| names.iter().any(|own| own == name))
    }

    pub fn are_aliases(&self, a: &str, b: &str) -> bool {
        let has = |names: &[String], name| names.iter().any(|own| own == name);
        self.0.values().any(|(_, names)| names.len() > 1 && has(names, a) && has(names, b))
    }
}

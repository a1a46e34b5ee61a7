//! The other way round, from names to addresses, and what else a tracer needs of a binary.
//! None of it is stable.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use foldhash::HashMap;
use object::{Endian, elf};

use crate::binary::Binary;
use crate::debug_files::{Search, mini_debug_info};
use crate::elf::{Contents, Dynamic, Elf};
use crate::error::{Error, Warnings};
use crate::go::GoTable;
use crate::limits;
use crate::options::Options;
use crate::symbol_table::containing;

/// The most bytes in all names together. Symbols can share their bytes, so a small file can hold many
/// long ones.
const MAX_LISTED_BYTES: u64 = 1 << 30;
const MAX_VERSION_BYTES: usize = 256;

#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Symbol {
    pub name: String,
    pub version: Option<String>,
    /// The symbol is of a version that only old binaries link to.
    pub is_obsolete: bool,
    pub kind: SymbolKind,
    pub address: u64,
    pub size: u64,
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SymbolKind {
    Function,
    /// An IFUNC, whose address is its resolver's.
    Indirect,
    /// In code, with no type.
    Label,
    Data,
}

#[doc(hidden)]
impl Binary {
    /// What it and its debug file define. A damaged table is left out.
    pub fn symbols(&self, options: &Options) -> Vec<Symbol> {
        let (own, search, warnings) =
            (&*self.elf, Search::new(self, options), &mut Warnings::default());
        let separate = (!own.has_symtab()).then(|| {
            search.debug_file(warnings).or_else(|| search.download(self.build_id()?, warnings))
        });
        let (separate, mini) = (separate.flatten(), mini_debug_info(own).ok().flatten());
        let mut symbols = Vec::new();
        for elf in [own].into_iter().chain(separate.as_ref().map(|found| &*found.elf)).chain(&mini)
        {
            let listed = elf
                .section_of_kind(elf::SHT_SYMTAB)
                .map(|table| list(own, elf.contents(table)?, elf.linked_contents(table)?, &[]));
            symbols.extend(listed.and_then(Result::ok).unwrap_or_default());
        }
        if symbols.is_empty()
            && let Ok(Some(table)) = GoTable::load(own)
        {
            symbols = table.symbols();
        }
        let dynamic = Dynamic::parse(own).and_then(|dynamic| {
            let tables = dynamic.symbols()?;
            list(own, tables.symbols, tables.strings, &tables.versions.into_bytes()?)
        });
        symbols.extend(dynamic.unwrap_or_default());
        symbols
    }

    pub fn has_fixed_addresses(&self) -> bool {
        self.elf.file_type == elf::ET_EXEC
    }

    pub fn is_go(&self) -> bool {
        ehbpf_gopclntab::Location::telltale_sections().any(|name| self.elf.section(name).is_some())
    }

    pub fn is_code(&self, address: u64) -> bool {
        containing(self.elf.code(), address).is_some()
    }

    pub fn offset_of_address(&self, address: u64) -> Option<u64> {
        self.elf.loads().find_map(|segment| {
            let inside = address.checked_sub(segment.addresses.start)?;
            segment.offset.checked_add(inside).filter(|_| inside < segment.file_size)
        })
    }

    /// As many of the bytes at an address as the file has.
    pub fn read(&self, address: u64, length: u64) -> Vec<u8> {
        let memory = self.elf.memory_from(address);
        memory.and_then(|memory| memory.read_at(0, length.min(memory.len()))).unwrap_or_default()
    }

    pub fn section_address(&self, name: &str) -> Option<u64> {
        self.elf.section(name).map(|section| section.address)
    }

    /// Empty if there is no such section.
    pub fn section_bytes(&self, name: &str) -> Result<Vec<u8>, Error> {
        let bytes = self.elf.contents_named(name).and_then(Contents::into_bytes);
        bytes.map_err(|error| Error::io(self.path(), error))
    }

    /// The ELF addresses that the words at `places` hold once the file is relocated.
    pub fn pointers_at(&self, places: &BTreeSet<u64>) -> Vec<u64> {
        let stored =
            |&place| Some((place, u64::from_le_bytes(*self.read(place, 8).first_chunk()?)));
        let mut pointers: BTreeMap<u64, u64> = places.iter().filter_map(stored).collect();
        let layout = self.elf.layout;
        let _ = Dynamic::parse(&self.elf).and_then(|dynamic| {
            let (symbols, size) = (dynamic.symbols()?.symbols, layout.symbol_size());
            dynamic.relocations(|relocation| {
                if let Some(pointer) = pointers.get_mut(&relocation.address) {
                    let symbol = symbols.read(u64::from(relocation.symbol) * size, size);
                    let symbol = layout.symbols(&symbol.unwrap_or_default()).pop();
                    *pointer = symbol.map_or(0, |s| s.address).wrapping_add(relocation.addend);
                }
            })
        });
        pointers.into_values().collect()
    }
}

fn list(
    elf: &Elf,
    symbols: Contents,
    strings: Contents,
    versions: &[u8],
) -> io::Result<Vec<Symbol>> {
    let (strings, code) = (strings.into_memory()?, elf.code());
    let version_names = version_names(elf).unwrap_or_default();
    let mut versions = versions.as_chunks().0.iter();
    let (mut listed, mut name_bytes) = (Vec::new(), 0);
    let limit = limits::most_from(strings.len()).min(MAX_LISTED_BYTES);
    for symbol in elf.layout.symbols(&symbols.into_bytes()?) {
        let index = versions.next().map_or(0, |&index| elf.layout.endian.read_u16(index));
        let in_code = containing(code, symbol.address).is_some();
        let kind = match symbol.kind {
            _ if [elf::SHN_UNDEF, elf::SHN_ABS].contains(&symbol.section) => continue,
            elf::STT_FUNC if in_code => SymbolKind::Function,
            elf::STT_GNU_IFUNC if in_code => SymbolKind::Indirect,
            elf::STT_NOTYPE if in_code => SymbolKind::Label,
            elf::STT_NOTYPE | elf::STT_OBJECT => SymbolKind::Data,
            _ => continue,
        };
        let Ok(mut name) = strings.string(symbol.name.into()) else { continue };
        name_bytes += name.len() as u64;
        if name_bytes > limit {
            break;
        }
        let mut is_obsolete = elf::VersymIndex(index).is_hidden();
        let mut version = version_names.get(&(index & 0x7fff)).cloned();
        // `.symtab` spells versions out: `name@OLD` and `name@@DEFAULT`.
        if let Some(at) = name.find('@') {
            is_obsolete = !name[at..].starts_with("@@");
            version = Some(name.split_off(at).trim_start_matches('@').to_owned());
        }
        let (address, size) = (symbol.address, symbol.size);
        listed.push(Symbol { name, version, is_obsolete, kind, address, size });
    }
    Ok(listed)
}

/// The versions that the file defines, by index.
fn version_names(elf: &Elf) -> Option<HashMap<u16, String>> {
    let section = elf.section_of_kind(elf::SHT_GNU_VERDEF)?;
    let strings = elf.linked_contents(section).ok()?;
    let bytes = elf.contents(section).ok()?.into_bytes().ok()?;
    let (endian, mut rest, mut names) = (elf.layout.endian, &bytes[..], HashMap::default());
    for _ in 0..u16::MAX {
        let (definition, _) = object::from_bytes::<elf::Verdef<_>>(rest).ok()?;
        let first = rest.get(definition.vd_aux.get(endian) as usize..)?;
        let (first, _) = object::from_bytes::<elf::Verdaux<_>>(first).ok()?;
        let name = strings.string(first.vda_name.get(endian).into());
        let name = name.ok().filter(|name| name.len() <= MAX_VERSION_BYTES)?;
        names.insert(definition.vd_ndx.get(endian).0, name);
        match definition.vd_next.get(endian) {
            0 => break,
            next => rest = rest.get(next as usize..)?,
        }
    }
    Some(names)
}

//! What the symbol tables and the dynamic section say about a binary's code.

use std::borrow::Cow;

use ehbpf_elf::{DynamicSection, Relocation, abi};
use foldhash::HashMap;

use crate::Arch;
use crate::elf::Image;

const MAX_IMPORT_NAME: u64 = 64;

/// Returns the addresses of function symbols, unsorted.
pub fn function_symbols(image: &Image) -> Vec<u64> {
    let table = |kind| image.sections().iter().find(|section| section.kind == kind);
    let section = table(abi::SHT_SYMTAB).or_else(|| table(abi::SHT_DYNSYM));
    let bytes = section.and_then(|section| image.section_data(section).ok());
    let bytes = bytes.unwrap_or_default();
    let functions = image.elf.format().symbols(&bytes).filter(|symbol| {
        matches!(symbol.kind, abi::STT_FUNC | abi::STT_GNU_IFUNC)
            && symbol.section != abi::SHN_UNDEF
    });
    functions.map(|symbol| symbol.address).collect()
}

/// The dynamic section. It is empty in a static executable.
pub struct Dynamic<'a> {
    image: &'a Image<'a>,
    entries: DynamicSection,
}

impl<'a> Dynamic<'a> {
    pub fn read(image: &'a Image<'a>) -> Self {
        Self { image, entries: image.elf.dynamic_section().unwrap_or_default() }
    }

    /// Whether the file needs no library: it is static, or the dynamic loader.
    pub fn is_self_contained(&self) -> bool {
        self.entries.value(abi::DT_NEEDED).is_none()
    }

    /// Returns whether `text` is part of a name that the file imports or exports.
    pub fn mentions(&self, text: &[u8]) -> bool {
        memchr::memmem::find(&self.table(abi::DT_STRTAB, abi::DT_STRSZ), text).is_some()
    }

    /// Returns the address of a symbol that the file defines.
    pub fn exported(&self, name: &[u8]) -> Option<u64> {
        let section =
            self.image.sections().iter().find(|section| section.kind == abi::SHT_DYNSYM)?;
        let symbols = self.image.section_data(section).ok()?;
        let (names, wanted) = (self.table(abi::DT_STRTAB, abi::DT_STRSZ), [name, b"\0"].concat());
        let symbol = self.image.elf.format().symbols(&symbols).find(|symbol| {
            let name = names.get(symbol.name as usize..).unwrap_or_default();
            name.starts_with(&wanted) && symbol.section != abi::SHN_UNDEF
        })?;
        Some(symbol.address)
    }

    /// Returns a map from the address of each relocated pointer to its value.
    pub fn relative_relocations(&self) -> HashMap<u64, u64> {
        let bytes = self.table(abi::DT_RELA, abi::DT_RELASZ);
        let relocations = self.image.elf.format().relocations(&bytes);
        let kind = match self.image.headers.arch {
            Arch::X86_64 => abi::R_X86_64_RELATIVE,
            Arch::Aarch64 => abi::R_AARCH64_RELATIVE,
        };
        let relative = relocations.filter(|r| r.kind == kind);
        relative.map(|r| (r.address, r.addend)).collect()
    }

    /// Returns a map from each GOT slot that holds one of the file's own symbols to its address.
    pub fn slots_of_own_symbols(&self) -> HashMap<u64, u64> {
        let (bytes, format) = (self.table(abi::DT_RELA, abi::DT_RELASZ), self.image.elf.format());
        let slot = |relocation: Relocation| {
            let offset = u64::from(relocation.symbol) * format.symbol_size();
            let address = self.entries.value(abi::DT_SYMTAB)?.checked_add(offset)?;
            let symbol = self.image.read(address, format.symbol_size()).ok()?;
            let symbol = format.symbols(&symbol).next().filter(|s| s.section != abi::SHN_UNDEF)?;
            Some((relocation.address, symbol.address))
        };
        let relocations = format.relocations(&bytes);
        let is_slot = |relocation: &Relocation| {
            [abi::R_X86_64_GLOB_DAT, abi::R_AARCH64_GLOB_DAT].contains(&relocation.kind)
        };
        relocations.filter(is_slot).filter_map(slot).collect()
    }

    pub fn imports(&self) -> Option<Imports> {
        let (symbols, names) =
            (self.entries.value(abi::DT_SYMTAB)?, self.entries.value(abi::DT_STRTAB)?);
        let bytes = self.table(abi::DT_JMPREL, abi::DT_PLTRELSZ);
        let format = self.image.elf.format();
        let slot = |relocation: Relocation| {
            let offset = u64::from(relocation.symbol) * format.symbol_size();
            (relocation.address, symbols.wrapping_add(offset))
        };
        let symbols = format.relocations(&bytes).map(slot).collect();
        Some(Imports { symbols, names })
    }

    fn table(&self, address: abi::DynamicTag, size: abi::DynamicTag) -> Cow<'a, [u8]> {
        let place = self.entries.value(address).zip(self.entries.value(size));
        let bytes = place.and_then(|(address, size)| self.image.read(address, size).ok());
        bytes.unwrap_or_default()
    }
}

/// The functions that the PLT's slots in the GOT are bound to.
#[derive(Default)]
pub struct Imports {
    /// Maps a GOT slot to the address of its symbol table entry.
    symbols: HashMap<u64, u64>,
    names: u64,
}

impl Imports {
    /// Returns the name of the function that `slot` is bound to, cut to [`MAX_IMPORT_NAME`] bytes.
    pub fn name(&self, image: &Image, slot: u64) -> Option<Vec<u8>> {
        let format = image.elf.format();
        let symbol = image.read(*self.symbols.get(&slot)?, format.symbol_size());
        let offset = format.symbols(&symbol.ok()?).next()?.name;
        let name = image.read(self.names.checked_add(offset.into())?, MAX_IMPORT_NAME);
        Some(name.ok()?.split(|&byte| byte == 0).next()?.to_vec())
    }
}

//! What the symbol tables and the dynamic section say about a binary's code.

use std::borrow::Cow;

use foldhash::HashMap;
use object::LittleEndian as LE;
use object::elf::{self, Dyn64, Rela64, Sym64};
use object::pod::{Pod, slice_from_bytes};

use crate::Arch;
use crate::elf::Image;

const MAX_DYNAMIC_BYTES: u64 = 64 << 10;
const MAX_IMPORT_NAME: u64 = 64;

/// Returns the addresses of function symbols, unsorted.
pub fn function_symbols(image: &Image) -> Vec<u64> {
    let table = |kind| image.sections.iter().find(|section| section.kind == kind);
    let section = table(elf::SHT_SYMTAB).or_else(|| table(elf::SHT_DYNSYM));
    let bytes = section.and_then(|section| image.section_data(section).ok());
    let bytes = bytes.unwrap_or_default();
    let functions = records::<Sym64<LE>>(&bytes).iter().filter(|symbol| {
        matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC)
            && symbol.st_shndx.get(LE) != elf::SHN_UNDEF
    });
    functions.map(|symbol| symbol.st_value.get(LE)).collect()
}

/// The dynamic section. It is empty in a static executable.
pub struct Dynamic<'a> {
    image: &'a Image<'a>,
    bytes: Cow<'a, [u8]>,
}

impl<'a> Dynamic<'a> {
    pub fn read(image: &'a Image<'a>) -> Self {
        let segment = image.headers.dynamic;
        let bytes = segment.and_then(|s| image.read(s.address, s.size.min(MAX_DYNAMIC_BYTES)).ok());
        let bytes = bytes.unwrap_or_default();
        Self { image, bytes }
    }

    /// Whether the file needs no library: it is static, or the dynamic loader.
    pub fn is_self_contained(&self) -> bool {
        self.value(elf::DT_NEEDED).is_none()
    }

    /// Returns whether `text` is part of a name that the file imports or exports.
    pub fn mentions(&self, text: &[u8]) -> bool {
        memchr::memmem::find(&self.table(elf::DT_STRTAB, elf::DT_STRSZ), text).is_some()
    }

    /// Returns the address of a symbol that the file defines.
    pub fn exported(&self, name: &[u8]) -> Option<u64> {
        let section = self.image.sections.iter().find(|section| section.kind == elf::SHT_DYNSYM)?;
        let symbols = self.image.section_data(section).ok()?;
        let (names, wanted) = (self.table(elf::DT_STRTAB, elf::DT_STRSZ), [name, b"\0"].concat());
        let symbol = records::<Sym64<LE>>(&symbols).iter().find(|symbol| {
            let name = names.get(symbol.st_name.get(LE) as usize..).unwrap_or_default();
            name.starts_with(&wanted) && symbol.st_shndx.get(LE) != elf::SHN_UNDEF
        })?;
        Some(symbol.st_value.get(LE))
    }

    /// Returns a map from the address of each relocated pointer to its value.
    pub fn relative_relocations(&self) -> HashMap<u64, u64> {
        let bytes = self.table(elf::DT_RELA, elf::DT_RELASZ);
        let relocations = records::<Rela64<LE>>(&bytes).iter();
        let kind = match self.image.headers.arch {
            Arch::X86_64 => elf::R_X86_64_RELATIVE,
            Arch::Aarch64 => elf::R_AARCH64_RELATIVE,
        };
        let relative = relocations.filter(|r| r.r_type(LE, false) == kind);
        relative.map(|r| (r.r_offset.get(LE), r.r_addend.get(LE) as u64)).collect()
    }

    pub fn imports(&self) -> Option<Imports> {
        let (symbols, names) = (self.value(elf::DT_SYMTAB)?, self.value(elf::DT_STRTAB)?);
        let bytes = self.table(elf::DT_JMPREL, elf::DT_PLTRELSZ);
        let slot = |relocation: &Rela64<LE>| {
            let offset = u64::from(relocation.r_sym(LE, false)) * size_of::<Sym64<LE>>() as u64;
            (relocation.r_offset.get(LE), symbols.wrapping_add(offset))
        };
        let symbols = records(&bytes).iter().map(slot).collect();
        Some(Imports { symbols, names })
    }

    fn value(&self, tag: elf::DynamicTag) -> Option<u64> {
        let entries = records::<Dyn64<LE>>(&self.bytes).iter();
        let mut entries = entries.take_while(|e| e.d_tag.get(LE) != elf::DT_NULL);
        Some(entries.find(|e| e.d_tag.get(LE) == tag)?.d_val.get(LE))
    }

    fn table(&self, address: elf::DynamicTag, size: elf::DynamicTag) -> Cow<'a, [u8]> {
        let place = self.value(address).zip(self.value(size));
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
        let symbol = image.read(*self.symbols.get(&slot)?, size_of::<Sym64<LE>>() as u64);
        let offset = records::<Sym64<LE>>(&symbol.ok()?).first()?.st_name.get(LE);
        let name = image.read(self.names.checked_add(offset.into())?, MAX_IMPORT_NAME);
        Some(name.ok()?.split(|&byte| byte == 0).next()?.to_vec())
    }
}

fn records<T: Pod>(bytes: &[u8]) -> &[T] {
    slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(records, _)| records)
}

//! What the dynamic loader reads, which is present even in a file with no section headers.

use std::ffi::CStr;

use object::read::elf::{Dyn, GnuHashTable};
use object::{Endian, elf};

use crate::limits::{MAX_DYNAMIC_BYTES, MAX_HASH_TABLE_BYTES, MAX_PATH_BYTES};
use crate::records::{by_class, whole_records};
use crate::{Elf, ElfAddress, Error, FileOffset, Input, LazyBytes, Relocation, SymbolTable};

/// The entries of the dynamic section. A static executable has none.
#[derive(Clone, Debug, Default)]
pub struct DynamicSection {
    entries: Vec<(elf::DynamicTag, u64)>,
}

impl DynamicSection {
    /// Returns the values of all entries with this tag, in order.
    pub fn values(&self, tag: elf::DynamicTag) -> impl Iterator<Item = u64> {
        self.entries.iter().filter(move |entry| entry.0 == tag).map(|entry| entry.1)
    }

    /// Returns the value of the first entry with this tag.
    pub fn value(&self, tag: elf::DynamicTag) -> Option<u64> {
        self.values(tag).next()
    }

    /// Like [`Self::value`], for a tag whose value is an address, such as `DT_STRTAB`.
    pub fn address(&self, tag: elf::DynamicTag) -> Option<ElfAddress> {
        self.value(tag).map(ElfAddress)
    }
}

impl<I: Input + Clone> Elf<I> {
    /// Reads the dynamic section, up to its `DT_NULL` entry.
    pub fn dynamic_section(&self) -> Result<DynamicSection, Error> {
        let Some(segment) = self.segment(elf::PT_DYNAMIC) else {
            return Ok(DynamicSection::default());
        };
        // The dynamic loader goes by the address, so that counts if the offset disagrees with it.
        let loaded = self.loads().rest_from(ElfAddress(segment.address)).unwrap_or(*segment);
        let size = segment.size.min(loaded.size).min(MAX_DYNAMIC_BYTES);
        let (bytes, endian) = (self.read(FileOffset(loaded.offset), size)?, self.format().endian);
        let entries = by_class!(self.format(), Entry = Dyn32 | Dyn64, {
            let entries = whole_records::<Entry>(&bytes).iter();
            let entries = entries.map(|entry| (entry.tag(endian), entry.val(endian)));
            entries.take_while(|&(tag, _)| tag != elf::DT_NULL).collect()
        });
        Ok(DynamicSection { entries })
    }

    /// Reads the path of the dynamic loader that the file asks for.
    pub fn interpreter(&self) -> Option<Vec<u8>> {
        self.path_at(self.segment(elf::PT_INTERP)?.offset)
    }

    /// Reads the string that is the value of an entry such as `DT_NEEDED` or `DT_RUNPATH`.
    /// Returns `None` if the string is damaged or longer than [`MAX_PATH_BYTES`].
    pub fn dynamic_string(&self, dynamic: &DynamicSection, value: u64) -> Option<Vec<u8>> {
        let table = self.loads().offset_of(dynamic.address(elf::DT_STRTAB)?)?;
        self.path_at(table.0.checked_add(value)?)
    }

    /// Returns `.dynsym`. In a file with no sections, it is found through the dynamic section.
    /// The table is empty if the file has none.
    pub fn dynamic_symbols(&self) -> Result<SymbolTable<I>, Error> {
        if let Some(section) = self.section_of_kind(elf::SHT_DYNSYM) {
            let versions = self.section_of_kind(elf::SHT_GNU_VERSYM);
            let versions = versions.and_then(|section| self.contents(section).ok());
            return self.symbols_in(section, versions.unwrap_or_default());
        }
        let dynamic = self.dynamic_section_if_no_sections()?;
        let table = |tag, size| self.dynamic_table(&dynamic, tag, size);
        let count = u64::from(self.dynamic_symbol_count(&dynamic)?);
        Ok(SymbolTable {
            format: self.format(),
            symbols: table(elf::DT_SYMTAB, count * self.format().symbol_size())?,
            strings: table(elf::DT_STRTAB, dynamic.value(elf::DT_STRSZ).unwrap_or(0))?,
            versions: table(elf::DT_VERSYM, count * 2).unwrap_or_default(),
        })
    }

    /// Visits the relocations that are applied at run time, starting with those of the PLT. In a
    /// file with no sections, only those of the PLT are visited.
    pub fn dynamic_relocations(&self, mut visit: impl FnMut(Relocation)) -> Result<(), Error> {
        let dynamic = self.dynamic_section_if_no_sections()?;
        let size = dynamic.value(elf::DT_PLTRELSZ).unwrap_or(0);
        let mut tables = vec![self.dynamic_table(&dynamic, elf::DT_JMPREL, size)?];
        for name in [".rela.plt", ".rela.iplt", ".rela.dyn"] {
            tables.push(self.contents_named(name)?);
        }
        let format = self.format();
        tables.iter().try_for_each(|table| {
            let visit_batch = |bytes: &[u8]| format.relocations(bytes).for_each(&mut visit);
            table.for_each_batch(format.relocation_size(), visit_batch)
        })
    }

    /// A file that has sections is read through them alone. In a separate debug file, the program
    /// headers point to tables that have been removed.
    fn dynamic_section_if_no_sections(&self) -> Result<DynamicSection, Error> {
        if self.sections().is_empty() { self.dynamic_section() } else { Ok(Default::default()) }
    }

    /// Returns the `size` bytes that the entry `tag` points to, or none if there is no such entry.
    fn dynamic_table(
        &self,
        dynamic: &DynamicSection,
        tag: elf::DynamicTag,
        size: u64,
    ) -> Result<LazyBytes<I>, Error> {
        match dynamic.address(tag) {
            Some(address) if size > 0 => self.contents_from(address)?.slice(0, size),
            _ => Ok(LazyBytes::default()),
        }
    }

    /// The dynamic section doesn't give the number of symbols, so it is taken from a hash table.
    fn dynamic_symbol_count(&self, dynamic: &DynamicSection) -> Result<u32, Error> {
        let endian = self.format().endian;
        if let Some(address) = dynamic.address(elf::DT_HASH) {
            let chain_count = self.contents_from(address)?.slice(4, 4)?.into_bytes()?;
            return Ok(endian.read_u32(*chain_count.first_chunk().ok_or(Error::OutOfBounds)?));
        }
        let Some(address) = dynamic.address(elf::DT_GNU_HASH) else {
            return Ok(0);
        };
        let rest = self.contents_from(address)?;
        let bytes = rest.read_up_to(0, MAX_HASH_TABLE_BYTES)?;
        let mut count = by_class!(self.format(), Header = FileHeader32 | FileHeader64, {
            let table = GnuHashTable::<Header>::parse(endian, &bytes);
            let table = table.map_err(|_| Error::corrupt("corrupt GNU hash table"))?;
            table.symbol_table_length(endian).unwrap_or(table.symbol_base())
        });
        // If nothing is exported, GNU ld's table doesn't count the imports.
        if count <= 1 {
            self.dynamic_relocations(|used| count = count.max(used.symbol.saturating_add(1)))?;
        }
        Ok(count)
    }

    fn path_at(&self, offset: u64) -> Option<Vec<u8>> {
        let size = self.size().checked_sub(offset)?.min(MAX_PATH_BYTES);
        let bytes = self.read(FileOffset(offset), size).ok()?;
        Some(CStr::from_bytes_until_nul(&bytes).ok()?.to_bytes().to_vec())
    }
}

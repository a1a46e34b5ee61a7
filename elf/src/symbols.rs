//! Symbol tables, with their strings and versions.

use foldhash::HashMap;
use object::{Endian, elf};

use crate::limits::MAX_VERSION_BYTES;
use crate::{Elf, ElfSymbol, Error, Input, LazyBytes, RecordFormat, Section};

/// `.symtab` or `.dynsym`. Its entries and names are read on demand.
pub struct SymbolTable<I> {
    pub(crate) format: RecordFormat,
    pub(crate) symbols: LazyBytes<I>,
    /// The string table that [`ElfSymbol::name`] is an offset in.
    pub strings: LazyBytes<I>,
    /// `.gnu.version`, which has an index for each symbol of `.dynsym`. It is empty for `.symtab`.
    pub(crate) versions: LazyBytes<I>,
}

impl<I: Input + Clone> SymbolTable<I> {
    /// Reads the symbol with this index.
    pub fn get(&self, index: u32) -> Result<ElfSymbol, Error> {
        let size = self.format.symbol_size();
        let bytes = self.symbols.read(u64::from(index) * size, size)?;
        self.format.symbols(&bytes).next().ok_or(Error::OutOfBounds)
    }

    /// Reads the name of one of this table's symbols.
    pub fn name(&self, symbol: &ElfSymbol) -> Result<String, Error> {
        self.strings.string(symbol.name.into())
    }

    /// Visits every symbol in order, without holding the whole table in memory.
    pub fn for_each(&self, mut visit: impl FnMut(ElfSymbol)) -> Result<(), Error> {
        let visit_batch = |bytes: &[u8]| self.format.symbols(bytes).for_each(&mut visit);
        self.symbols.for_each_batch(self.format.symbol_size(), visit_batch)
    }

    /// Like [`Self::for_each`], and also passes each symbol's version index, or 0 if it has none.
    pub fn for_each_versioned(
        &self,
        mut visit: impl FnMut(ElfSymbol, elf::VersymIndex),
    ) -> Result<(), Error> {
        let versions = self.versions.read(0, self.versions.len())?;
        let mut versions = versions.as_chunks().0.iter();
        self.for_each(|symbol| {
            let version = versions.next().map_or(0, |&bytes| self.format.endian.read_u16(bytes));
            visit(symbol, elf::VersymIndex(version));
        })
    }
}

impl<I: Input + Clone> Elf<I> {
    /// Returns `.symtab`, unless the file has been stripped of it.
    pub fn symtab(&self) -> Result<Option<SymbolTable<I>>, Error> {
        let section = self.section_of_kind(elf::SHT_SYMTAB);
        section.map(|section| self.symbols_in(section, LazyBytes::default())).transpose()
    }

    pub(crate) fn symbols_in(
        &self,
        section: &Section,
        versions: LazyBytes<I>,
    ) -> Result<SymbolTable<I>, Error> {
        let (symbols, strings) = (self.contents(section)?, self.linked_contents(section)?);
        Ok(SymbolTable { format: self.format(), symbols, strings, versions })
    }

    /// Reads the names of the symbol versions that the file defines, keyed by their index. Returns
    /// `None` if the file defines none, or its definitions are damaged.
    pub fn version_names(&self) -> Option<HashMap<u16, String>> {
        let section = self.section_of_kind(elf::SHT_GNU_VERDEF)?;
        let strings = self.linked_contents(section).ok()?;
        let bytes = self.contents(section).ok()?.into_bytes().ok()?;
        let (endian, mut rest, mut names) = (self.format().endian, &bytes[..], HashMap::default());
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
}

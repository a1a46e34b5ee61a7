//! Sections: their headers, their names and their contents.

use std::ops::Range;

use object::elf;

use crate::limits::MAX_SECTION_NAME_BYTES;
use crate::{Elf, Error, FileOffset, Input, LazyBytes, compression};

/// A section header.
#[derive(Clone, Debug)]
pub struct Section {
    /// The offset of the name in the table of section names.
    pub(crate) name: u32,
    /// The type, such as `SHT_SYMTAB`.
    pub kind: elf::SectionType,
    /// The flags, such as `SHF_ALLOC`.
    pub flags: elf::SectionFlags,
    /// The ELF address of the first byte, or 0 if the section is not loaded.
    pub address: u64,
    /// The file offset of the first byte.
    pub offset: u64,
    /// The length as it is stored, so before any decompression.
    pub size: u64,
    pub(crate) link: u32,
    pub(crate) align: u64,
}

impl Section {
    /// Returns the ELF addresses of the section.
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }

    /// Returns the file offsets of the section.
    pub fn offsets(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.size)
    }

    /// Returns whether the section holds code.
    pub fn is_executable(&self) -> bool {
        self.flags.contains(elf::SHF_EXECINSTR)
    }

    /// Returns whether the section has bytes in this file. In a separate debug file, code has none.
    pub fn has_data(&self) -> bool {
        self.kind != elf::SHT_NOBITS && self.size != 0
    }
}

#[derive(Default)]
pub(crate) struct SectionTable {
    sections: Vec<Section>,
    /// The table of section names, or `None` if it can't be read.
    names: Option<Vec<u8>>,
}

impl<I: Input + Clone> Elf<I> {
    /// Reads the section headers. If that fails, the file can still be used, and has no sections.
    pub fn read_sections(&mut self) -> Result<(), Error> {
        let headers = self.header().sections(self.input())?;
        let names = headers.names_index.and_then(|index| {
            let names = self.contents(headers.sections.get(index as usize)?).ok()?;
            Some(names.read_up_to(0, MAX_SECTION_NAME_BYTES).ok()?.into_owned())
        });
        self.section_table = SectionTable { sections: headers.sections, names };
        Ok(())
    }

    /// Returns how many bytes of the input belong to the ELF file. Other data may follow them.
    pub fn extent(&self) -> u64 {
        let sections = self.sections().iter().filter(|section| section.has_data());
        let ends = sections.map(|section| section.offsets().end);
        let ends = ends.chain(self.segments().iter().map(|segment| segment.offsets().end));
        let table = (!self.sections().is_empty())
            .then(|| self.header().sections_end(self.sections().len()));
        ends.chain(table).max().unwrap_or(0).min(self.size())
    }

    /// Returns the section headers, in the file's order.
    pub fn sections(&self) -> &[Section] {
        &self.section_table.sections
    }

    /// Like [`Self::sections`], but returns none if the table of their names can't be read. That
    /// is a sign that the other headers are damaged too.
    pub fn intact_sections(&self) -> &[Section] {
        if self.section_table.names.is_some() { self.sections() } else { &[] }
    }

    /// Returns whether sections can be found by name.
    pub fn has_section_names(&self) -> bool {
        self.section_table.names.as_ref().is_some_and(|names| !names.is_empty())
    }

    /// Returns every section of this name, with or without data.
    pub fn sections_named(&self, name: &str) -> impl Iterator<Item = &Section> {
        // Looking for the end of each name would be quadratic if all shared one long name.
        self.sections().iter().filter(move |section| {
            self.names_from(section).strip_prefix(name.as_bytes()).and_then(<[u8]>::first)
                == Some(&0)
        })
    }

    /// Returns the first section of this name that has bytes in the file.
    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections_named(name).find(|section| section.has_data())
    }

    /// Like [`Self::section`], but for `.debug_*` it also finds the compressed form `.zdebug_*`.
    pub fn section_or_zdebug(&self, name: &str) -> Option<&Section> {
        let zdebug = || self.section(&format!(".zdebug_{}", name.strip_prefix(".debug_")?));
        self.section(name).or_else(zdebug)
    }

    /// Returns the first section of this type.
    pub fn section_of_kind(&self, kind: elf::SectionType) -> Option<&Section> {
        self.sections().iter().find(|section| section.kind == kind)
    }

    /// Returns whether the section is stored compressed, in either of the two formats.
    pub fn is_compressed(&self, section: &Section) -> bool {
        section.flags.contains(elf::SHF_COMPRESSED)
            || self.names_from(section).starts_with(b".zdebug")
    }

    /// Returns a window on a section's contents, which decompresses them as they are read.
    pub fn contents(&self, section: &Section) -> Result<LazyBytes<I>, Error> {
        let stored = self.contents_at(FileOffset(section.offset), section.size)?;
        if section.flags.contains(elf::SHF_COMPRESSED) {
            compression::open_compressed(stored, self.format())
        } else if self.is_compressed(section) {
            compression::open_zdebug(stored)
        } else {
            Ok(stored)
        }
    }

    /// Returns the contents of the section that [`Self::section_or_zdebug`] finds. They are empty
    /// if there is no such section.
    pub fn contents_named(&self, name: &str) -> Result<LazyBytes<I>, Error> {
        self.section_or_zdebug(name).map_or(Ok(LazyBytes::default()), |found| self.contents(found))
    }

    /// Returns the contents of the section that `section` links to, such as a symbol table's strings.
    pub(crate) fn linked_contents(&self, section: &Section) -> Result<LazyBytes<I>, Error> {
        let linked = self.sections().get(section.link as usize);
        self.contents(linked.ok_or_else(|| Error::corrupt("its linked section does not exist"))?)
    }

    /// Returns the table of section names, from the start of this section's name on.
    fn names_from(&self, section: &Section) -> &[u8] {
        let names = self.section_table.names.as_deref().unwrap_or_default();
        names.get(section.name as usize..).unwrap_or_default()
    }
}

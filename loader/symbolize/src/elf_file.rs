//! A binary or a debug file, with its path and the facts about it that every look-up needs.

use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};

use ehbpf_elf::{Elf, ElfSegment, Section, abi};
use ehbpf_fs::Root;
use gimli::RunTimeEndian;

use crate::byte_source::ByteSource;
use crate::error::Error;

/// An open ELF file of any class, machine and type. It dereferences to the ELF reader.
pub(crate) struct ElfFile {
    reader: Elf<ByteSource>,
    /// The path that messages give for the file.
    pub path: PathBuf,
    /// Why the file has no sections, if its section headers are damaged.
    pub section_error: Option<Error>,
    pub build_id: Option<Vec<u8>>,
    code: Vec<Range<u64>>,
    /// Whether the executable sections have their contents.
    keeps_code: bool,
}

impl ElfFile {
    pub fn open(root: &Root, path: &Path) -> Result<Self, Error> {
        let source = root.open_file(path).and_then(ByteSource::from_file);
        Self::parse(source.map_err(|error| Error::io(path, error))?, path)
    }

    pub fn parse(source: ByteSource, path: &Path) -> Result<Self, Error> {
        let mut reader = Elf::open(source).map_err(|error| Error::io(path, error))?;
        let section_error = match reader.read_sections() {
            Err(error @ ehbpf_elf::Error::TooMany { .. }) => return Err(Error::io(path, error)),
            result => result.err().map(|error| Error::io(path, error)),
        };
        let (build_id, code) = (reader.gnu_build_id(), find_code(&reader));
        let is_dropped = |it: &Section| it.is_executable() && it.kind == abi::SHT_NOBITS;
        let keeps_code = !reader.sections().iter().any(is_dropped);
        Ok(Self { reader, path: path.to_owned(), section_error, build_id, code, keeps_code })
    }

    pub fn endian(&self) -> RunTimeEndian {
        if self.format().is_little_endian() { RunTimeEndian::Little } else { RunTimeEndian::Big }
    }

    pub fn has_dwarf(&self) -> bool {
        self.section_or_zdebug(".debug_info").is_some()
    }

    pub fn has_symtab(&self) -> bool {
        self.section_of_kind(abi::SHT_SYMTAB).is_some()
    }

    /// Returns the sorted addresses of the executable sections, or of the executable segments if
    /// there are no such sections.
    pub fn code(&self) -> &[Range<u64>] {
        &self.code
    }

    /// Returns whether the file holds the instructions at `address`, as a debug file does not.
    pub fn has_code_at(&self, address: u64) -> bool {
        self.keeps_code && self.loads().iter().any(|load| load.addresses().contains(&address))
    }

    /// Returns the file offsets of the parts that names are read from.
    pub fn name_sources(&self) -> Vec<Range<u64>> {
        let go_table = ehbpf_gopclntab::table_section(self);
        let is_go = ehbpf_gopclntab::has_go_sections(self);
        if self.sections().is_empty() || is_go && go_table.is_none() {
            // No section says where the names are, so they may be anywhere in the file.
            return std::iter::once(0..self.size()).collect();
        }
        let has_names = |section: &&Section| match section.kind {
            abi::SHT_NOBITS => false,
            abi::SHT_DYNSYM | abi::SHT_STRTAB => true,
            _ => !section.flags.contains(abi::SHF_ALLOC),
        };
        let sections = self.sections().iter().filter(has_names).chain(go_table);
        let clamp = |part: Range<u64>| part.start.min(self.size())..part.end.min(self.size());
        sections.map(Section::offsets).map(clamp).collect()
    }
}

impl Deref for ElfFile {
    type Target = Elf<ByteSource>;

    fn deref(&self) -> &Self::Target {
        &self.reader
    }
}

fn find_code(elf: &Elf<ByteSource>) -> Vec<Range<u64>> {
    let flags = abi::SHF_ALLOC | abi::SHF_EXECINSTR;
    let sections = elf.sections().iter().filter(|section| section.flags.contains(flags));
    let mut code: Vec<_> = sections.map(Section::addresses).collect();
    if code.is_empty() {
        let segments = elf.loads().iter().filter(|segment| segment.executable);
        code.extend(segments.map(ElfSegment::memory_addresses));
    }
    code.retain(|range| !range.is_empty());
    code.sort_by_key(|range| range.start);
    code
}

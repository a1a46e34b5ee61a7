//! ELF headers, in a form that is the same for every class and byte order.

mod contents;
mod dynamic;
mod records;
mod source;

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use ehbpf_gopclntab::Location;
use object::read::ReadCache;
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{Endianness, elf};

pub(crate) use contents::Contents;
pub(crate) use dynamic::{Dynamic, DynamicSymbols};
pub(crate) use records::{Layout, Relocation};
pub(crate) use source::Source;

use crate::error::{Error, malformed};
use crate::root::Root;

/// A look-up by address may try each. A linker writes about a dozen.
const MAX_PROGRAM_HEADERS: u32 = 1024;
const MAX_SECTIONS: u32 = 1 << 20;
const MAX_SECTION_NAME_BYTES: u64 = 64 << 20;
const MAX_NOTE_BYTES: u64 = 1 << 20;

pub(crate) struct Elf {
    pub path: PathBuf,
    pub source: Source,
    pub layout: Layout,
    pub machine: elf::Machine,
    pub file_type: elf::FileType,
    pub segments: Vec<Segment>,
    pub sections: Vec<Section>,
    /// Why `sections` is empty though the file claims some.
    pub section_error: Option<Error>,
    pub build_id: Option<Vec<u8>>,
    section_names: Vec<u8>,
    code: Vec<Range<u64>>,
}

pub(crate) struct Segment {
    pub kind: elf::ProgramType,
    pub executable: bool,
    pub addresses: Range<u64>,
    pub offset: u64,
    pub file_size: u64,
    align: u64,
}

pub(crate) struct Section {
    name: u32,
    pub kind: elf::SectionType,
    pub flags: elf::SectionFlags,
    pub address: u64,
    pub size: u64,
    pub link: u32,
    offset: u64,
    align: u64,
}

impl Section {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }
}

impl Elf {
    pub fn parse(source: Source, path: &Path) -> Result<Self, Error> {
        let parsed = match source.read_at(0, source.len().min(5)).as_deref() {
            Ok(b"\x7fELF\x01") => Self::parse_as::<elf::FileHeader32<_>>(&source, path),
            Ok(b"\x7fELF\x02") => Self::parse_as::<elf::FileHeader64<_>>(&source, path),
            Ok(_) => Err(malformed("not an ELF file")),
            Err(error) => Err(io::Error::new(error.kind(), error.to_string())),
        };
        parsed.map_err(|error| Error::io(path, error))
    }

    pub fn open(root: &Root, path: &Path) -> Result<Self, Error> {
        let source = root.open_file(path).and_then(Source::from_file);
        Self::parse(source.map_err(|error| Error::io(path, error))?, path)
    }

    fn parse_as<H: FileHeader<Endian = Endianness>>(
        source: &Source,
        path: &Path,
    ) -> io::Result<Self> {
        let corrupt = |cause| malformed(format!("truncated or corrupt ELF file: {cause}"));
        let data = &ReadCache::new(source.cursor());
        let header = H::parse(data).map_err(corrupt)?;
        let endian = header.endian().map_err(corrupt)?;
        for (count, limit, what) in [
            (header.phnum(endian, data), MAX_PROGRAM_HEADERS, "program headers"),
            (header.shnum(endian, data), MAX_SECTIONS, "sections"),
        ] {
            if count.is_ok_and(|count| count > limit) {
                return Err(malformed(format!("it has more {what} than the limit of {limit}")));
            }
        }
        let segment = |header: &H::ProgramHeader| {
            let address: u64 = header.p_vaddr(endian).into();
            Segment {
                kind: header.p_type(endian),
                executable: header.p_flags(endian).contains(elf::PF_X),
                addresses: address..address.saturating_add(header.p_memsz(endian).into()),
                offset: header.p_offset(endian).into(),
                file_size: header.p_filesz(endian).into(),
                align: header.p_align(endian).into(),
            }
        };
        let section = |header: &H::SectionHeader| Section {
            name: header.sh_name(endian),
            kind: header.sh_type(endian),
            flags: header.sh_flags(endian),
            address: header.sh_addr(endian).into(),
            size: header.sh_size(endian).into(),
            link: header.sh_link(endian),
            offset: header.sh_offset(endian).into(),
            align: header.sh_addralign(endian).into(),
        };
        let segments = header.program_headers(endian, data).map_err(corrupt)?;
        let mut elf = Self {
            path: path.to_owned(),
            source: source.clone(),
            layout: Layout { is_64: header.is_type_64(), endian },
            machine: header.e_machine(endian),
            file_type: header.e_type(endian),
            segments: segments.iter().map(segment).collect(),
            sections: Vec::new(),
            section_error: None,
            build_id: None,
            section_names: Vec::new(),
            code: Vec::new(),
        };
        match header.section_headers(endian, data) {
            Ok(sections) => elf.sections = sections.iter().map(section).collect(),
            Err(cause) => elf.section_error = Some(Error::io(path, corrupt(cause))),
        }
        let names = header.shstrndx(endian, data).ok().and_then(|index| {
            let names = elf.contents(elf.sections.get(index as usize)?);
            names.and_then(|names| names.read_up_to(0, MAX_SECTION_NAME_BYTES)).ok()
        });
        elf.section_names = names.unwrap_or_default();
        elf.build_id = elf.find_build_id();
        elf.code = elf.find_code();
        Ok(elf)
    }

    fn find_build_id(&self) -> Option<Vec<u8>> {
        let sections = self.sections.iter().filter(|s| s.kind == elf::SHT_NOTE);
        let segments = self.segments.iter().filter(|s| s.kind == elf::PT_NOTE);
        let sections = sections.map(|s| (s.offset, s.size, s.align));
        let segments = segments.map(|s| (s.offset, s.file_size, s.align));
        let mut notes = sections.take(64).chain(segments.take(64));
        notes.find_map(|(offset, size, align)| {
            let bytes = self.source.read_at(offset, size.min(MAX_NOTE_BYTES)).ok()?;
            self.layout.build_id(&bytes, align)
        })
    }

    fn is_named(&self, section: &Section, name: &str) -> bool {
        let own = self.section_names.get(section.name as usize..);
        own.and_then(|own| own.strip_prefix(name.as_bytes())?.first()) == Some(&0)
    }

    /// The section of that name, if its contents are in this file.
    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections_named(name).next()
    }

    pub fn sections_named(&self, name: &str) -> impl Iterator<Item = &Section> {
        let present = |s: &&Section| s.kind != elf::SHT_NOBITS && s.size != 0;
        self.sections.iter().filter(present).filter(move |section| self.is_named(section, name))
    }

    pub fn section_of_kind(&self, kind: elf::SectionType) -> Option<&Section> {
        self.sections.iter().find(|section| section.kind == kind)
    }

    pub fn contents(&self, section: &Section) -> io::Result<Contents> {
        let source = self.source.slice(section.offset, section.size)?;
        if section.flags.contains(elf::SHF_COMPRESSED) {
            self.layout.decompress(source)
        } else {
            Ok(Contents::plain(source))
        }
    }

    /// The contents of the section of that name, which are empty if there is none.
    pub fn contents_named(&self, name: &str) -> io::Result<Contents> {
        if let Some(section) = self.section(name) {
            return self.contents(section);
        }
        // Before SHF_COMPRESSED there was `.zdebug_*`: "ZLIB", a big-endian size, the stream.
        let Some(section) = self.section(&name.replacen(".debug_", ".zdebug_", 1)) else {
            return Ok(Contents::default());
        };
        let source = self.source.slice(section.offset, section.size)?;
        let header = source.read_at(0, 12)?;
        let size = header.strip_prefix(b"ZLIB").and_then(|s| s.first_chunk());
        let size = u64::from_be_bytes(*size.ok_or_else(|| malformed("unknown compression"))?);
        Contents::zlib(source.slice(12, source.len() - 12)?, size)
    }

    pub fn has_dwarf(&self) -> bool {
        self.section(".debug_info").is_some() || self.section(".zdebug_info").is_some()
    }

    pub fn has_symtab(&self) -> bool {
        self.section_of_kind(elf::SHT_SYMTAB).is_some()
    }

    /// The whole file, with code and debug information left as zeros that take no memory.
    pub fn data_image(&self) -> io::Result<Vec<u8>> {
        let is_data = |s: &&Section| {
            s.kind != elf::SHT_PROGBITS
                || s.flags.contains(elf::SHF_ALLOC) && !s.flags.contains(elf::SHF_EXECINSTR)
        };
        let skipped = self.sections.iter().filter(|section| !is_data(section));
        let holes = skipped.map(|s| s.offset..s.offset.saturating_add(s.size));
        self.source.read_around(holes.collect())
    }

    /// The parts of the file that names are read from.
    pub fn name_sources(&self) -> Vec<Range<u64>> {
        let go_table = self.section(".gopclntab").or(self.section(".data.rel.ro.gopclntab"));
        let is_go = Location::telltale_sections().any(|name| self.section(name).is_some());
        if self.sections.is_empty() || is_go && go_table.is_none() {
            // With no section to say where they are, they may be anywhere.
            return std::iter::once(0..self.source.len()).collect();
        }
        let has_names = |section: &&Section| match section.kind {
            elf::SHT_NOBITS => false,
            elf::SHT_DYNSYM | elf::SHT_STRTAB => true,
            _ => !section.flags.contains(elf::SHF_ALLOC),
        };
        let sections = self.sections.iter().filter(has_names).chain(go_table);
        let clamp = |offset: u64| offset.min(self.source.len());
        sections.map(|s| clamp(s.offset)..clamp(s.offset.saturating_add(s.size))).collect()
    }

    /// The contents of the section that `section` links to, such as a symbol table's strings.
    pub fn linked_contents(&self, section: &Section) -> io::Result<Contents> {
        let linked = self.sections.get(section.link as usize);
        self.contents(linked.ok_or_else(|| malformed("a section links to none"))?)
    }

    pub fn segment(&self, kind: elf::ProgramType) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.kind == kind)
    }

    pub fn loads(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|s| s.kind == elf::PT_LOAD)
    }

    /// What the file holds from `address` to the end of its segment.
    pub fn memory_from(&self, address: u64) -> io::Result<Source> {
        let found = self.loads().find_map(|segment| {
            let skipped = address.checked_sub(segment.addresses.start)?;
            let size = segment.file_size.checked_sub(skipped).filter(|&n| n > 0)?;
            Some((segment.offset.checked_add(skipped)?, size))
        });
        let (offset, size) =
            found.ok_or_else(|| malformed(format!("no segment holds address {address:#x}")))?;
        let left = self.source.len().saturating_sub(offset);
        self.source.slice(offset, size.min(left))
    }

    /// Where code is: the executable sections, or else the executable segments. Sorted.
    pub fn code(&self) -> &[Range<u64>] {
        &self.code
    }

    fn find_code(&self) -> Vec<Range<u64>> {
        let flags = elf::SHF_ALLOC | elf::SHF_EXECINSTR;
        let sections = self.sections.iter().filter(|s| s.flags.contains(flags));
        let mut code: Vec<_> = sections.map(Section::addresses).collect();
        if code.is_empty() {
            let segments = self.loads().filter(|segment| segment.executable);
            code.extend(segments.map(|segment| segment.addresses.clone()));
        }
        code.retain(|range| !range.is_empty());
        code.sort_by_key(|range| range.start);
        code
    }
}

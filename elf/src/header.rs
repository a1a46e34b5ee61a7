//! The file header, and the tables of program headers and section headers that it points to.

use std::cell::Cell;
use std::io;

use object::read::elf::{self as read, ProgramHeader, SectionHeader};
use object::read::{ReadCache, ReadCacheOps};
use object::{Endianness, elf};

use crate::limits::{MAX_PROGRAM_HEADERS, MAX_SECTIONS};
use crate::records::{RecordFormat, by_class, widen};
use crate::{ElfSegment, Error, Input, Section};

const MAX_HEADER_BYTES: usize = size_of::<elf::FileHeader64<Endianness>>();

/// Returns whether the file starts with ELF's magic number.
pub fn has_magic(input: &dyn Input) -> bool {
    input.bytes_at(0, elf::ELFMAG.len()).is_ok_and(|magic| *magic == elf::ELFMAG)
}

/// The header at the start of an ELF file.
#[derive(Clone, Debug)]
pub struct FileHeader {
    /// The class as the file gives it. An unknown class is read as 64-bit.
    pub class: elf::FileClass,
    /// The layout of the file's records. An unknown byte order is read as big-endian.
    pub format: RecordFormat,
    /// The machine that the file is built for.
    pub machine: elf::Machine,
    /// Whether it is an executable, a shared library, an object file or a core dump.
    pub file_type: elf::FileType,
    /// The ELF address of the entry point, or 0.
    pub entry: u64,
    /// The size of the file when the header was read. No later read goes past it.
    pub(crate) file_size: u64,
    bytes: [u8; MAX_HEADER_BYTES],
}

/// The section headers, and the index of the section that holds their names.
pub(crate) struct SectionHeaders {
    pub sections: Vec<Section>,
    pub names_index: Option<u32>,
}

impl FileHeader {
    /// Reads the header. Only its magic number and length are checked, so that the caller can
    /// refuse a file for its machine or type before anything else is found to be wrong with it.
    pub fn read(input: &dyn Input) -> Result<Self, Error> {
        let file_size = input.size()?;
        let start = input.bytes_at(0, file_size.min(MAX_HEADER_BYTES as u64) as usize)?;
        if !start.starts_with(&elf::ELFMAG) {
            return Err(Error::NotElf);
        }
        let mut bytes = [0; MAX_HEADER_BYTES];
        bytes.iter_mut().zip(&*start).for_each(|(byte, read)| *byte = *read);
        let ident = view::<elf::FileHeader64<Endianness>>(&bytes).e_ident;
        let is_little_endian = ident.data == elf::ELFDATA2LSB;
        let format = RecordFormat {
            is_64: ident.class != elf::ELFCLASS32,
            endian: if is_little_endian { Endianness::Little } else { Endianness::Big },
        };
        by_class!(format, Header = FileHeader32 | FileHeader64, {
            if start.len() < size_of::<Header>() {
                parse::<Header>(&start)?;
            }
            let header = view::<Header>(&bytes);
            Ok(Self {
                class: ident.class,
                format,
                machine: header.e_machine.get(format.endian),
                file_type: header.e_type.get(format.endian),
                entry: widen(header.e_entry.get(format.endian)),
                file_size,
                bytes,
            })
        })
    }

    /// Fails unless the class, the byte order and the version are ones that the standard defines.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        if ![elf::ELFCLASS32, elf::ELFCLASS64].contains(&self.class) {
            return Err(Error::NotElf);
        }
        by_class!(self.format, Header = FileHeader32 | FileHeader64, parse::<Header>(&self.bytes))
    }

    /// Returns the file offset after the table of section headers, which has `count` entries.
    pub(crate) fn sections_end(&self, count: usize) -> u64 {
        by_class!(self.format, Header = FileHeader32 | FileHeader64, {
            let (header, endian) = (view::<Header>(&self.bytes), self.format.endian);
            let bytes = count as u64 * u64::from(header.e_shentsize.get(endian));
            widen(header.e_shoff.get(endian)).saturating_add(bytes)
        })
    }

    /// Reads the program headers.
    pub(crate) fn segments(&self, input: &dyn Input) -> Result<Vec<ElfSegment>, Error> {
        self.read_table(input, |data| {
            by_class!(self.format, Header = FileHeader32 | FileHeader64, {
                segments(view::<Header>(&self.bytes), self.format.endian, data)
            })
        })
    }

    /// Reads the section headers.
    pub(crate) fn sections(&self, input: &dyn Input) -> Result<SectionHeaders, Error> {
        self.read_table(input, |data| {
            by_class!(self.format, Header = FileHeader32 | FileHeader64, {
                sections(view::<Header>(&self.bytes), self.format.endian, data)
            })
        })
    }

    /// Lets `read` use the `object` crate on `input`. That crate drops the cause of a failed read,
    /// so the cause is kept here and takes the place of the error that `read` returns.
    fn read_table<T>(
        &self,
        input: &dyn Input,
        read: impl FnOnce(&ReadCache<InputCursor>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let failure = Cell::new(None);
        let cursor = InputCursor { input, size: self.file_size, position: 0, failure: &failure };
        read(&ReadCache::new(cursor)).map_err(|error| failure.take().map_or(error, Error::Io))
    }
}

fn view<H: object::Pod>(bytes: &[u8; MAX_HEADER_BYTES]) -> &H {
    object::from_bytes(bytes).expect("the buffer holds a header of either class").0
}

fn parse<H: read::FileHeader>(bytes: &[u8]) -> Result<(), Error> {
    let is_truncated = bytes.len() < size_of::<H>();
    let error = |cause| Error::BadHeaders { part: "ELF header", is_truncated, cause };
    H::parse(bytes).map(drop).map_err(error)
}

fn segments<H: read::FileHeader>(
    header: &H,
    endian: H::Endian,
    data: &ReadCache<InputCursor>,
) -> Result<Vec<ElfSegment>, Error> {
    let (part, count) = ("program headers", header.phnum(endian, data));
    if count.is_ok_and(|count| count as usize > MAX_PROGRAM_HEADERS) {
        return Err(Error::TooMany { what: part, limit: MAX_PROGRAM_HEADERS });
    }
    let is_truncated =
        count.is_ok() && usize::from(header.e_phentsize(endian)) == size_of::<H::ProgramHeader>();
    let table = header.program_headers(endian, data);
    let table = table.map_err(|cause| Error::BadHeaders { part, is_truncated, cause })?;
    let segment = |header: &H::ProgramHeader| ElfSegment {
        kind: header.p_type(endian),
        address: header.p_vaddr(endian).into(),
        offset: header.p_offset(endian).into(),
        size: header.p_filesz(endian).into(),
        memory_size: header.p_memsz(endian).into(),
        executable: header.p_flags(endian).contains(elf::PF_X),
        writable: header.p_flags(endian).contains(elf::PF_W),
        align: header.p_align(endian).into(),
    };
    Ok(table.iter().map(segment).collect())
}

fn sections<H: read::FileHeader>(
    header: &H,
    endian: H::Endian,
    data: &ReadCache<InputCursor>,
) -> Result<SectionHeaders, Error> {
    let (part, count) = ("section headers", header.shnum(endian, data));
    if count.is_ok_and(|count| count as usize > MAX_SECTIONS) {
        return Err(Error::TooMany { what: "sections", limit: MAX_SECTIONS });
    }
    let is_truncated = usize::from(header.e_shentsize(endian)) == size_of::<H::SectionHeader>();
    let table = header.section_headers(endian, data);
    let table = table.map_err(|cause| Error::BadHeaders { part, is_truncated, cause })?;
    let section = |header: &H::SectionHeader| Section {
        name: header.sh_name(endian),
        kind: header.sh_type(endian),
        flags: header.sh_flags(endian),
        address: header.sh_addr(endian).into(),
        offset: header.sh_offset(endian).into(),
        size: header.sh_size(endian).into(),
        link: header.sh_link(endian),
        align: header.sh_addralign(endian).into(),
    };
    // A file whose sections have no names points to section 0, which is empty.
    let is_unnamed = header.e_shstrndx(endian) == elf::SHN_UNDEF;
    Ok(SectionHeaders {
        sections: table.iter().map(section).collect(),
        names_index: header.shstrndx(endian, data).ok().or(is_unnamed.then_some(0)),
    })
}

/// Adapts an [`Input`] to the interface through which the `object` crate reads.
struct InputCursor<'a> {
    input: &'a dyn Input,
    size: u64,
    position: u64,
    failure: &'a Cell<Option<io::Error>>,
}

impl ReadCacheOps for InputCursor<'_> {
    fn len(&mut self) -> Result<u64, ()> {
        Ok(self.size)
    }

    fn seek(&mut self, position: u64) -> Result<u64, ()> {
        self.position = position;
        Ok(position)
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, ()> {
        let length = self.size.saturating_sub(self.position).min(buffer.len() as u64) as usize;
        self.read_exact(&mut buffer[..length]).map(|()| length)
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> Result<(), ()> {
        let bytes = self.input.bytes_at(self.position, buffer.len());
        let bytes = bytes.map_err(|error| self.failure.set(Some(error)))?;
        buffer.copy_from_slice(bytes.get(..buffer.len()).ok_or(())?);
        self.position += buffer.len() as u64;
        Ok(())
    }
}

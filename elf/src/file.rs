//! An open ELF file, and reads from it by file offset or by address.

use std::borrow::Cow;

use object::elf;

use crate::lazy_bytes::check_range;
use crate::limits::MAX_READ_BYTES;
use crate::sections::SectionTable;
use crate::{
    ElfAddress, ElfSegment, Error, FileHeader, FileOffset, Input, LazyBytes, LoadSegments,
    RecordFormat,
};

/// An ELF file whose headers have been read. Everything else is read on demand.
///
/// `I` is a handle to the file that is cheap to clone, such as `&dyn Input` or `&[u8]`.
pub struct Elf<I> {
    input: I,
    header: FileHeader,
    segments: Vec<ElfSegment>,
    loads: LoadSegments,
    pub(crate) section_table: SectionTable,
}

impl<I: Input + Clone> Elf<I> {
    /// Reads the file header, the program headers and the section headers.
    ///
    /// A file with damaged section headers is opened as if it had none, since running it needs
    /// none. Use [`Self::open`] and [`Self::read_sections`] to learn of such damage.
    pub fn parse(input: I) -> Result<Self, Error> {
        let mut elf = Self::open(input)?;
        let _ = elf.read_sections();
        Ok(elf)
    }

    /// Reads and checks the file header, and reads the program headers.
    pub fn open(input: I) -> Result<Self, Error> {
        let header = FileHeader::read(&input)?;
        header.validate()?;
        Self::with_header(input, header)
    }

    /// Reads the program headers of a file whose header the caller has read and checked.
    pub fn with_header(input: I, header: FileHeader) -> Result<Self, Error> {
        let segments = header.segments(&input)?;
        let loads = LoadSegments::of(&segments);
        Ok(Self { input, header, segments, loads, section_table: SectionTable::default() })
    }

    /// Returns the handle that the file is read through.
    pub fn input(&self) -> &I {
        &self.input
    }

    /// Returns the file header.
    pub fn header(&self) -> &FileHeader {
        &self.header
    }

    /// Returns the layout of the file's records.
    pub fn format(&self) -> RecordFormat {
        self.header.format
    }

    /// Returns the size that the file had when it was opened.
    pub fn size(&self) -> u64 {
        self.header.file_size
    }

    /// Returns the segments of every kind, in the order of their program headers.
    pub fn segments(&self) -> &[ElfSegment] {
        &self.segments
    }

    /// Returns the segment of this kind. Of several, the last counts, as in the dynamic loader.
    pub fn segment(&self, kind: elf::ProgramType) -> Option<&ElfSegment> {
        self.segments.iter().rfind(|segment| segment.kind == kind)
    }

    /// Returns the loadable segments, which turn addresses into file offsets and back.
    pub fn loads(&self) -> &LoadSegments {
        &self.loads
    }

    /// Reads exactly `size` bytes at a file offset.
    pub fn read(&self, offset: FileOffset, size: u64) -> Result<Cow<'_, [u8]>, Error> {
        check_range(offset.0, size, self.size())?;
        if size > MAX_READ_BYTES {
            return Err(Error::TooLarge);
        }
        Ok(self.input.bytes_at(offset.0, size as usize)?)
    }

    /// Returns a window on `size` bytes at a file offset, without reading them.
    pub fn contents_at(&self, offset: FileOffset, size: u64) -> Result<LazyBytes<I>, Error> {
        LazyBytes::new(self.input.clone(), self.size()).slice(offset.0, size)
    }

    /// Returns a window from `address` to the end of its segment, or of the file if that is sooner.
    pub fn contents_from(&self, address: ElfAddress) -> Result<LazyBytes<I>, Error> {
        let rest = self.loads.rest_from(address).ok_or(Error::Unmapped(address))?;
        let in_file = self.size().saturating_sub(rest.offset);
        self.contents_at(FileOffset(rest.offset), rest.size.min(in_file))
    }
}

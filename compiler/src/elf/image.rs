//! An executable or shared library whose sections and code are read on demand.

use std::borrow::Cow;

use ehbpf_elf::{Elf, ElfAddress, FileOffset, Input, Section, abi};

use super::MAX_READ;
use super::error::reading;
use super::headers::{Headers, open_loadable};
use crate::Error;

/// The most code that a file may have. It bounds the analysis and the size of the table's index,
/// whatever the program headers claim.
pub(crate) const MAX_CODE_BYTES: u64 = 4 << 30;
/// How many times larger than the file its code may be. Several segments can map the same bytes,
/// which multiplies the work that a file causes.
const MAX_CODE_COPIES: u64 = 4;

/// An ELF file that is open for compiling. Each read is held to the compiler's size limit.
#[doc(hidden)]
pub struct Image<'a> {
    pub(crate) elf: Elf<&'a dyn Input>,
    pub headers: Headers,
}

#[doc(hidden)]
impl<'a> Image<'a> {
    pub fn open(input: &'a dyn Input) -> Result<Self, Error> {
        let mut elf = open_loadable(input)?;
        let headers = Headers::of(&elf)?;
        // A file runs without section headers, so damaged ones must not keep it from compiling.
        let _ = elf.read_sections();
        Ok(Self { elf, headers })
    }

    /// Returns the section headers, or none if they are missing or damaged.
    pub fn sections(&self) -> &[Section] {
        self.elf.intact_sections()
    }

    /// Returns the first section of this name that has bytes in the file.
    pub fn section(&self, name: &str) -> Option<&Section> {
        self.elf.section(name)
    }

    pub(crate) fn debug_frame(&self) -> Option<&Section> {
        self.elf.section_or_zdebug(".debug_frame")
    }

    /// Returns whether a note or a section says that Go's toolchain built the file.
    pub(crate) fn is_go(&self) -> bool {
        self.headers.go_build_id.is_some() || ehbpf_gopclntab::has_go_sections(&self.elf)
    }

    /// Reads a section's bytes as they are stored, without decompressing them.
    pub(crate) fn stored_data(&self, section: &Section) -> Result<Cow<'_, [u8]>, Error> {
        self.read_at(FileOffset(section.offset), section.size, "sections")
    }

    /// Reads a section's bytes, and decompresses them if they are compressed.
    pub fn section_data(&self, section: &Section) -> Result<Cow<'_, [u8]>, Error> {
        if !self.elf.is_compressed(section) {
            return self.stored_data(section);
        }
        self.check_read(FileOffset(section.offset), section.size, "sections")?;
        let bytes = self.elf.contents(section).and_then(|contents| match contents.len() {
            ..=MAX_READ => contents.into_bytes(),
            _ => Err(ehbpf_elf::Error::TooLarge),
        });
        bytes.map(Cow::Owned).map_err(|error| match reading("decompressed section")(error) {
            error @ (Error::TooLarge { .. } | Error::Io(_)) => error,
            _ => Error::Corrupt("compressed section"),
        })
    }

    /// Reads `len` bytes at an ELF address, or fewer if the segment ends sooner.
    pub fn read(&self, address: u64, len: u64) -> Result<Cow<'_, [u8]>, Error> {
        let rest = self.headers.segments.rest_from(ElfAddress(address));
        let rest = rest.ok_or(Error::Corrupt("address, outside every segment"))?;
        self.read_at(FileOffset(rest.offset), len.min(rest.size), "segments")
    }

    /// Reads the file from its start to the end of its last loadable segment.
    pub(crate) fn loaded_bytes(&self) -> Result<Cow<'_, [u8]>, Error> {
        let end = self.headers.segments.iter().map(|segment| segment.offsets().end).max();
        self.read_at(FileOffset(0), end.unwrap_or(0), "segments")
    }

    /// Fails if some of the code isn't in the file, or if there is too much code.
    pub(crate) fn require_code(&self) -> Result<(), Error> {
        if self.elf.sections_named(".text").any(|text| text.kind == abi::SHT_NOBITS) {
            return Err(Error::NotLoadable("a separate debug file"));
        }
        let size = self.elf.size();
        let code = self.headers.segments.iter().filter(|s| s.executable);
        if code.clone().any(|s| s.size > 0 && s.offsets().end > size) {
            return Err(Error::Truncated("code"));
        }
        match code.fold(0, |sum, segment| segment.size.saturating_add(sum)) {
            total if total > MAX_CODE_BYTES => {
                Err(Error::TooLarge { what: "code", limit: MAX_CODE_BYTES })
            }
            total if total / MAX_CODE_COPIES > size => {
                Err(Error::Corrupt("program headers: they map the same code over and over"))
            }
            _ => Ok(()),
        }
    }

    fn read_at(
        &self,
        offset: FileOffset,
        len: u64,
        what: &'static str,
    ) -> Result<Cow<'_, [u8]>, Error> {
        self.check_read(offset, len, what)?;
        self.elf.read(offset, len).map_err(reading(what))
    }

    /// Fails if `len` bytes at `offset` aren't all in the file, or are more than [`MAX_READ`].
    fn check_read(&self, offset: FileOffset, len: u64, what: &'static str) -> Result<(), Error> {
        self.elf.contents_at(offset, len).map_err(reading(what))?;
        if len > MAX_READ { Err(Error::TooLarge { what, limit: MAX_READ }) } else { Ok(()) }
    }
}

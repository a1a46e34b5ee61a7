//! What the file header, the program headers and the notes say: all that mapping a file needs.

use std::ops::Range;

use ehbpf_elf::{Elf, ElfSegment, FileHeader, FileOffset, Input, LoadSegments, abi};

use super::error::reading;
use crate::{Arch, Error};

/// Even a kernel's code ends below this address, so rounding an address up can't overflow.
const ADDRESS_LIMIT: u64 = u64::MAX - (1 << 24);

/// What the headers of an ELF file say.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Headers {
    /// The machine that the file is built for.
    pub arch: Arch,
    /// The entry point, or 0.
    pub entry: u64,
    /// The loadable segments, which turn addresses into file offsets and back.
    #[doc(hidden)]
    pub segments: LoadSegments,
    /// The segment `PT_GNU_EH_FRAME`, which holds `.eh_frame_hdr`.
    #[doc(hidden)]
    pub eh_frame_hdr: Option<ElfSegment>,
    /// The segment `PT_INTERP`, which holds the path of the dynamic loader.
    #[doc(hidden)]
    pub interpreter: Option<ElfSegment>,
    /// The GNU build ID.
    pub build_id: Option<Vec<u8>>,
    /// Go's build ID.
    #[doc(hidden)]
    pub go_build_id: Option<Vec<u8>>,
}

impl Headers {
    /// Reads the headers, and refuses a file that isn't an executable or shared library for an [`Arch`].
    pub fn read(input: &dyn Input) -> Result<Self, Error> {
        Self::of(&open_loadable(input)?)
    }

    pub(super) fn of(elf: &Elf<&dyn Input>) -> Result<Self, Error> {
        let ids = elf.loaded_build_ids();
        Ok(Self {
            arch: arch(elf.header())?,
            entry: elf.header().entry,
            segments: elf.loads().clone(),
            eh_frame_hdr: elf.segment(abi::PT_GNU_EH_FRAME).filter(|s| s.size > 0).copied(),
            interpreter: elf.segment(abi::PT_INTERP).copied(),
            build_id: ids.gnu,
            go_build_id: ids.go,
        })
    }

    /// Returns the ELF address of the first byte of an executable mapping of `len` bytes from the
    /// file offset `offset`. The mapping's load bias is its runtime address minus this address.
    ///
    /// A mapping starts on a page boundary, and lld and mold pack segments so that one page of the
    /// file belongs to several. So the answer can differ from that of [`Self::address_of`].
    pub fn mapping_address(&self, offset: u64, len: u64) -> Option<u64> {
        Some(self.segments.mapping_addresses(FileOffset(offset), len).next()?.0)
    }

    /// Returns the ELF address of the byte at a file offset.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        Some(self.segments.address_of(FileOffset(offset))?.0)
    }

    /// Returns the addresses of the executable segments that a process could map. The ranges are
    /// sorted, and those that touch or overlap are joined.
    #[doc(hidden)]
    pub fn code(&self) -> Vec<Range<u64>> {
        let executable = self.segments.iter().filter(|s| s.executable && s.size > 0);
        let mut ranges: Vec<_> = executable.map(ElfSegment::addresses).collect();
        ranges.retain(|range| range.end < ADDRESS_LIMIT);
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touch = next.start <= kept.end;
            if touch {
                kept.end = kept.end.max(next.end);
            }
            touch
        });
        ranges
    }
}

/// Reads the file header and the program headers, but no sections. Refuses a file that isn't an
/// executable or shared library for an [`Arch`].
pub fn open_loadable(input: &dyn Input) -> Result<Elf<&dyn Input>, Error> {
    let header = FileHeader::read(input).map_err(reading("ELF header"))?;
    arch(&header)?;
    match header.file_type {
        abi::ET_EXEC | abi::ET_DYN => {}
        abi::ET_REL => return Err(Error::NotLoadable("an object file")),
        abi::ET_CORE => return Err(Error::NotLoadable("a core dump")),
        _ => return Err(Error::Corrupt("ELF header")),
    }
    let elf = Elf::with_header(input, header).map_err(reading("program headers"))?;
    if elf.segments().is_empty() {
        return Err(Error::Corrupt("program headers"));
    }
    Ok(elf)
}

fn arch(header: &FileHeader) -> Result<Arch, Error> {
    let name = match (header.machine, header.class, header.format.is_little_endian()) {
        (abi::EM_X86_64, abi::ELFCLASS64, true) => return Ok(Arch::X86_64),
        (abi::EM_AARCH64, abi::ELFCLASS64, true) => return Ok(Arch::Aarch64),
        (abi::EM_X86_64, abi::ELFCLASS32, true) => "x32 (32-bit pointers)",
        (abi::EM_AARCH64, abi::ELFCLASS32, true) => "aarch64 with 32-bit pointers",
        (abi::EM_AARCH64, _, false) => "big-endian aarch64",
        (abi::EM_X86_64 | abi::EM_AARCH64, ..) => return Err(Error::Corrupt("ELF header")),
        (abi::EM_386, ..) => "32-bit x86",
        (abi::EM_ARM, ..) => "32-bit ARM",
        (abi::EM_RISCV, ..) => "RISC-V",
        (abi::EM_PPC | abi::EM_PPC64, ..) => "PowerPC",
        (abi::EM_S390, ..) => "s390",
        (abi::EM_MIPS, ..) => "MIPS",
        (abi::EM_LOONGARCH, ..) => "LoongArch",
        (abi::EM_SPARC | abi::EM_SPARC32PLUS | abi::EM_SPARCV9, ..) => "SPARC",
        (abi::EM_BPF, ..) => "BPF",
        (other, ..) => return Err(Error::Machine(format!("ELF machine {}", other.0))),
    };
    Err(Error::Machine(name.into()))
}

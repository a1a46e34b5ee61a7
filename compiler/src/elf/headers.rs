//! The file header, the program headers and the notes: all that mapping a file needs.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::NoteIterator;

use super::input::{Input, read};
use crate::{Arch, Error};

/// The page sizes that a kernel may have, from the smallest.
pub const PAGE_SIZES: [u64; 3] = [4 << 10, 16 << 10, 64 << 10];
/// Even a kernel's code ends below this, where rounding an address up can't overflow.
const ADDRESS_LIMIT: u64 = u64::MAX - (1 << 24);
/// A look-up by address may try each. A linker writes about a dozen.
const MAX_PROGRAM_HEADERS: usize = 1024;
const MAX_NOTE_BYTES: u64 = 64 << 10;
const MAX_NOTE_SEGMENTS: usize = 16;

/// What the headers of an ELF file say.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Headers {
    /// The machine that it is built for.
    pub arch: Arch,
    /// The entry point, or 0.
    pub entry: u64,
    /// The loadable segments, in the file's order.
    #[doc(hidden)]
    pub segments: Vec<Segment>,
    /// Where `.eh_frame_hdr` is, by `PT_GNU_EH_FRAME`.
    #[doc(hidden)]
    pub eh_frame_hdr: Option<Segment>,
    /// Where the dynamic section is.
    #[doc(hidden)]
    pub dynamic: Option<Segment>,
    /// Where the path of its dynamic loader is.
    #[doc(hidden)]
    pub interpreter: Option<Segment>,
    /// The GNU build ID.
    pub build_id: Option<Vec<u8>>,
    /// Go's build ID.
    #[doc(hidden)]
    pub go_build_id: Option<Vec<u8>>,
}

/// A part of the file and the address that it is loaded at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// The ELF address of its first byte.
    pub address: u64,
    /// The file offset of its first byte.
    pub offset: u64,
    /// The segment's length in the file.
    pub size: u64,
    /// Whether it is mapped to be run.
    pub executable: bool,
}

impl Segment {
    /// The ELF addresses of its bytes.
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }

    /// Where it is in the file.
    pub fn offsets(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.size)
    }
}

impl Headers {
    /// Reads the headers, and refuses a file that isn't an executable or shared library for an [`Arch`].
    pub fn read(input: &dyn Input) -> Result<Self, Error> {
        Self::read_after(&file_header(input)?, input)
    }

    pub(super) fn read_after(file: &FileHeader64<LE>, input: &dyn Input) -> Result<Self, Error> {
        let entry_size = size_of::<ProgramHeader64<LE>>();
        let count = usize::from(file.e_phnum.get(LE));
        if count == 0 || usize::from(file.e_phentsize.get(LE)) != entry_size {
            return Err(Error::Corrupt("program headers"));
        }
        if count > MAX_PROGRAM_HEADERS {
            return Err(Error::TooMany { what: "program headers", limit: MAX_PROGRAM_HEADERS });
        }
        let len = (count * entry_size) as u64;
        let bytes = read(input, file.e_phoff.get(LE), len, "program headers")?;
        let programs: &[ProgramHeader64<LE>] = object::pod::slice_from_all_bytes(&bytes)
            .map_err(|()| Error::Corrupt("program headers"))?;

        let mut headers = Self {
            arch: arch(file)?,
            entry: file.e_entry.get(LE),
            segments: Vec::new(),
            eh_frame_hdr: None,
            dynamic: None,
            interpreter: None,
            build_id: None,
            go_build_id: None,
        };
        let mut notes = Vec::new();
        for program in programs {
            let segment = Segment {
                address: program.p_vaddr.get(LE),
                offset: program.p_offset.get(LE),
                size: program.p_filesz.get(LE),
                executable: program.p_flags.get(LE).contains(elf::PF_X),
            };
            match program.p_type.get(LE) {
                elf::PT_LOAD => headers.segments.push(segment),
                elf::PT_GNU_EH_FRAME if segment.size > 0 => headers.eh_frame_hdr = Some(segment),
                elf::PT_DYNAMIC => headers.dynamic = Some(segment),
                elf::PT_INTERP => headers.interpreter = Some(segment),
                elf::PT_NOTE => notes.push((segment, program.p_align.get(LE))),
                _ => {}
            }
        }
        for (segment, align) in notes.into_iter().take(MAX_NOTE_SEGMENTS) {
            let len = segment.size.min(MAX_NOTE_BYTES);
            // Notes only name the file, so it is of use without them.
            if let Ok(bytes) = read(input, segment.offset, len, "notes") {
                headers.take_build_ids(&bytes, align);
            }
        }
        Ok(headers)
    }

    fn take_build_ids(&mut self, bytes: &[u8], align: u64) {
        let Ok(mut notes) = NoteIterator::<FileHeader64<LE>>::new(LE, align, bytes) else {
            return;
        };
        while let Ok(Some(note)) = notes.next() {
            let id = match (note.name(), note.n_type(LE)) {
                (elf::ELF_NOTE_GNU, elf::NT_GNU_BUILD_ID) => &mut self.build_id,
                (elf::ELF_NOTE_GO, elf::NT_GO_BUILD_ID) => &mut self.go_build_id,
                _ => continue,
            };
            id.get_or_insert_with(|| note.desc().to_vec());
        }
    }

    /// The ELF address of the first byte of an executable mapping of `len` bytes from the file
    /// offset `offset`. The mapping's load bias is its runtime address less this.
    ///
    /// A mapping starts on a page boundary, and lld and mold pack segments so that one page of the
    /// file belongs to several. So this asks which code is mapped, not which segment `offset` is in.
    pub fn mapping_address(&self, offset: u64, len: u64) -> Option<u64> {
        self.mapping_addresses(offset, len).next()
    }

    /// All that [`Self::mapping_address`] may be, in the order in which a loader maps them. There
    /// are several if two executable segments lie in the same pages of the file.
    #[doc(hidden)]
    pub fn mapping_addresses(&self, offset: u64, len: u64) -> impl Iterator<Item = u64> {
        let end = offset.saturating_add(len);
        let fit = move |segment: &Segment| {
            let own = segment.offsets();
            let starts_it = |size: &u64| own.start & !(size - 1) == offset;
            let ends_it = |size: &u64| own.end.checked_next_multiple_of(*size) == Some(end);
            let overlap = own.end.min(end).checked_sub(own.start.max(offset))?;
            let is_whole = PAGE_SIZES.iter().any(|size| starts_it(size) && ends_it(size));
            let share = if is_whole { u64::MAX } else { overlap };
            (overlap > 0).then(|| (segment.executable, PAGE_SIZES.iter().any(starts_it), share))
        };
        let best = self.segments.iter().filter_map(fit).max();
        let fitting = self.segments.iter().filter(move |s| best.is_some() && fit(s) == best);
        fitting.map(move |s| s.address.wrapping_sub(s.offset).wrapping_add(offset))
    }

    /// The ELF address of the byte at a file offset.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        let mut segments = self.segments.iter();
        let segment = segments.find(|segment| segment.offsets().contains(&offset))?;
        segment.address.checked_add(offset - segment.offset)
    }

    /// What is left of the loadable segment that holds `address`, from there on.
    #[doc(hidden)]
    pub fn segment_from(&self, address: u64) -> Option<Segment> {
        let mut segments = self.segments.iter();
        let segment = segments.find(|segment| segment.addresses().contains(&address))?;
        let skipped = address - segment.address;
        Some(Segment {
            address,
            offset: segment.offset.checked_add(skipped)?,
            size: segment.size - skipped,
            executable: segment.executable,
        })
    }

    /// The addresses of the executable segments that can be mapped: sorted, with those that touch joined.
    #[doc(hidden)]
    pub fn code(&self) -> Vec<Range<u64>> {
        let executable = self.segments.iter().filter(|s| s.executable && s.size > 0);
        let mut ranges: Vec<_> = executable.map(Segment::addresses).collect();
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

pub(super) fn file_header(input: &dyn Input) -> Result<FileHeader64<LE>, Error> {
    let len = input.size()?.min(size_of::<FileHeader64<LE>>() as u64);
    let bytes = read(input, 0, len, "ELF header")?;
    if !bytes.starts_with(&elf::ELFMAG) {
        return Err(Error::NotElf);
    }
    // The fields up to the machine lie alike in every class.
    let (&file, _) = object::pod::from_bytes::<FileHeader64<LE>>(&bytes)
        .map_err(|()| Error::Truncated("ELF header"))?;
    arch(&file)?;
    match file.e_type.get(LE) {
        elf::ET_EXEC | elf::ET_DYN => Ok(file),
        elf::ET_REL => Err(Error::NotLoadable("an object file")),
        elf::ET_CORE => Err(Error::NotLoadable("a core dump")),
        _ => Err(Error::Corrupt("ELF header")),
    }
}

fn arch(file: &FileHeader64<LE>) -> Result<Arch, Error> {
    let little_endian = file.e_ident.data == elf::ELFDATA2LSB;
    let mut machine = file.e_machine.get(LE);
    if !little_endian {
        machine.0 = machine.0.swap_bytes();
    }
    let name = match (machine, file.e_ident.class, little_endian) {
        (elf::EM_X86_64, elf::ELFCLASS64, true) => return Ok(Arch::X86_64),
        (elf::EM_AARCH64, elf::ELFCLASS64, true) => return Ok(Arch::Aarch64),
        (elf::EM_X86_64, elf::ELFCLASS32, true) => "x32 (32-bit pointers)",
        (elf::EM_AARCH64, elf::ELFCLASS32, true) => "aarch64 with 32-bit pointers",
        (elf::EM_AARCH64, _, false) => "big-endian aarch64",
        (elf::EM_X86_64 | elf::EM_AARCH64, ..) => return Err(Error::Corrupt("ELF header")),
        (elf::EM_386, ..) => "32-bit x86",
        (elf::EM_ARM, ..) => "32-bit ARM",
        (elf::EM_RISCV, ..) => "RISC-V",
        (elf::EM_PPC | elf::EM_PPC64, ..) => "PowerPC",
        (elf::EM_S390, ..) => "s390",
        (elf::EM_MIPS, ..) => "MIPS",
        (elf::EM_LOONGARCH, ..) => "LoongArch",
        (elf::EM_SPARC | elf::EM_SPARC32PLUS | elf::EM_SPARCV9, ..) => "SPARC",
        (elf::EM_BPF, ..) => "BPF",
        (other, ..) => return Err(Error::Machine(format!("ELF machine {}", other.0))),
    };
    Err(Error::Machine(name.into()))
}

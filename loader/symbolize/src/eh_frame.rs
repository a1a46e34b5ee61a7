//! The extents of functions, from `.eh_frame`, which stripping leaves in place.

use std::io;
use std::ops::Range;

use ehbpf_elf::{ElfAddress, FileOffset, abi};
use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset};
use gimli::{CommonInformationEntry, Reader, RunTimeEndian, UnwindSection};

use crate::byte_source::Slice;
use crate::elf_file::ElfFile;
use crate::error::malformed;

/// The longest CIE that is accepted, because a CIE is parsed again for each of its FDEs. A real one
/// has a few dozen bytes.
const MAX_CIE_BYTES: usize = 4096;

pub(crate) struct FunctionExtents {
    endian: RunTimeEndian,
    address_size: u8,
    eh_frame: Vec<u8>,
    address: u64,
    /// For each FDE, the first address that it covers and its offset in the section. Sorted.
    fdes: Vec<(u64, usize)>,
    /// The end address of each of `fdes`. It is set by [`Self::compact`], which also frees
    /// `eh_frame`.
    ends: Option<Vec<u64>>,
    /// The offset and the addresses of the FDE that was parsed last.
    last: Option<(usize, Range<u64>)>,
}

impl FunctionExtents {
    pub fn load(elf: &ElfFile) -> io::Result<Self> {
        let mut extents = Self {
            endian: elf.endian(),
            address_size: elf.format().address_size(),
            eh_frame: Vec::new(),
            address: 0,
            fdes: Vec::new(),
            ends: None,
            last: None,
        };
        let section = elf.section(".eh_frame");
        if let Some(section) = section {
            extents.address = section.address;
            extents.eh_frame = elf.contents(section)?.into_bytes()?;
        }
        if extents.read_header(elf).is_err() || extents.fdes.is_empty() {
            extents.fdes = extents.scan();
        }
        extents.fdes.sort_unstable();
        Ok(extents)
    }

    pub fn held_bytes(&self) -> usize {
        let ends = self.ends.as_deref().map_or(0, size_of_val);
        self.eh_frame.len() + size_of_val(self.fdes.as_slice()) + ends
    }

    /// Parses every FDE now, so that the section's bytes can be freed.
    pub fn compact(&mut self) {
        if self.ends.is_none() {
            let end = |&(start, offset)| self.parse(offset).map_or(start, |extent| extent.end);
            self.ends = Some(self.fdes.iter().map(end).collect());
            self.eh_frame = Vec::new();
        }
    }

    /// Takes the FDEs from the search table of `.eh_frame_hdr`, without parsing them.
    fn read_header(&mut self, elf: &ElfFile) -> io::Result<()> {
        let Some(segment) = elf.segment(abi::PT_GNU_EH_FRAME) else {
            return Ok(());
        };
        let bytes = elf.read(FileOffset(segment.offset), segment.size)?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(segment.address);
        let header = EhFrameHdr::new(&bytes, self.endian)
            .parse(&bases, self.address_size)
            .map_err(malformed)?;
        if self.eh_frame.is_empty() {
            self.address = header.eh_frame_ptr().direct().map_err(malformed)?;
            self.eh_frame = elf.contents_from(ElfAddress(self.address))?.into_bytes()?;
        }
        let Some(table) = header.table() else {
            return Ok(());
        };
        let mut rows = table.iter(&bases);
        while let Some((start, fde)) = rows.next().map_err(malformed)? {
            let offset = fde.pointer().wrapping_sub(self.address);
            self.fdes.push((start.pointer(), offset as usize));
        }
        Ok(())
    }

    /// Finds the FDEs by parsing the whole section, for a file with no usable search table.
    fn scan(&self) -> Vec<(u64, usize)> {
        let (section, bases) = self.section();
        let mut entries = section.entries(&bases);
        let mut fdes = Vec::new();
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(fde) = partial.parse(|section, bases, at| self.cie(section, bases, at))
                && fde.len() > 0
            {
                fdes.push((fde.initial_address(), fde.offset()));
            }
        }
        fdes
    }

    fn cie<'a>(
        &self,
        section: &EhFrame<Slice<'a>>,
        bases: &BaseAddresses,
        offset: EhFrameOffset,
    ) -> gimli::Result<CommonInformationEntry<Slice<'a>>> {
        let rest = self.eh_frame.get(offset.0..).unwrap_or_default();
        match Slice::new(rest, self.endian).read_initial_length()? {
            (..=MAX_CIE_BYTES, _) => section.cie_from_offset(bases, offset),
            _ => Err(gimli::Error::UnsupportedOffset),
        }
    }

    fn section(&self) -> (EhFrame<Slice<'_>>, BaseAddresses) {
        let mut section = EhFrame::new(&self.eh_frame, self.endian);
        section.set_address_size(self.address_size);
        (section, BaseAddresses::default().set_eh_frame(self.address))
    }

    /// Returns the addresses of the FDE that covers `address`.
    pub fn find(&mut self, address: u64) -> Option<Range<u64>> {
        let index = self.count_up_to(address).checked_sub(1)?;
        let (start, offset) = self.fdes[index];
        if self.last.as_ref().is_none_or(|last| last.0 != offset) {
            let known = self.ends.as_ref().map(|ends| start..ends[index]);
            self.last = Some((offset, known.or_else(|| self.parse(offset))?));
        }
        Some(self.last.clone()?.1).filter(|extent| extent.contains(&address))
    }

    fn parse(&self, offset: usize) -> Option<Range<u64>> {
        let (section, bases) = self.section();
        let cie = |section: &_, bases: &_, at| self.cie(section, bases, at);
        let fde = section.fde_from_offset(&bases, EhFrameOffset(offset), cie);
        fde.ok().map(|fde| fde.initial_address()..fde.end_address())
    }

    /// Returns the addresses between the FDEs on either side of `address`, which none may cover.
    pub fn gap_around(&mut self, address: u64) -> Range<u64> {
        let (before, after) = self.fdes.split_at(self.count_up_to(address));
        let end = after.first().map_or(u64::MAX, |next| next.0);
        let previous = before.last().map(|previous| previous.0);
        let start = previous.map_or(0, |start| self.find(start).map_or(start, |it| it.end));
        start.min(address)..end
    }

    /// Returns the number of FDEs that start at or before `address`.
    fn count_up_to(&self, address: u64) -> usize {
        self.fdes.partition_point(|&(start, _)| start <= address)
    }
}

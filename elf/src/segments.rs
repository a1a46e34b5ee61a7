//! Segments, and the conversion between ELF addresses and file offsets.

use std::ops::{Deref, Range};

use object::elf;

use crate::{ElfAddress, FileOffset};

/// The page sizes that a kernel may have, smallest first.
pub const PAGE_SIZES: [u64; 3] = [4 << 10, 16 << 10, 64 << 10];

/// A program header: a part of the file, and the address that it is loaded at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ElfSegment {
    /// The type, such as `PT_LOAD`.
    pub kind: elf::ProgramType,
    /// The ELF address of the first byte.
    pub address: u64,
    /// The file offset of the first byte.
    pub offset: u64,
    /// The length in the file.
    pub size: u64,
    /// The length in memory, where zeros follow the bytes from the file.
    pub memory_size: u64,
    /// Whether the segment is mapped executable.
    pub executable: bool,
    /// Whether the segment is mapped writable.
    pub writable: bool,
    pub(crate) align: u64,
}

impl ElfSegment {
    /// Returns the ELF addresses of the bytes that come from the file.
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }

    /// Returns the ELF addresses that the segment takes in memory.
    pub fn memory_addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.memory_size)
    }

    /// Returns the file offsets of the segment's bytes.
    pub fn offsets(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.size)
    }
}

/// A file's `PT_LOAD` segments, in the order of their program headers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadSegments(Vec<ElfSegment>);

impl LoadSegments {
    pub(crate) fn of(segments: &[ElfSegment]) -> Self {
        Self(segments.iter().filter(|segment| segment.kind == elf::PT_LOAD).copied().collect())
    }

    /// Returns the address at which the byte at `offset` is loaded.
    pub fn address_of(&self, offset: FileOffset) -> Option<ElfAddress> {
        let segment = self.iter().find(|segment| segment.offsets().contains(&offset.0))?;
        segment.address.checked_add(offset.0 - segment.offset).map(ElfAddress)
    }

    /// Returns where the byte at `address` is in the file.
    pub fn offset_of(&self, address: ElfAddress) -> Option<FileOffset> {
        self.rest_from(address).map(|rest| FileOffset(rest.offset))
    }

    /// Returns the segment that holds `address`, without the part before that address.
    pub fn rest_from(&self, address: ElfAddress) -> Option<ElfSegment> {
        let segment = self.iter().find(|segment| segment.addresses().contains(&address.0))?;
        let skipped = address.0 - segment.address;
        Some(ElfSegment {
            address: address.0,
            offset: segment.offset.checked_add(skipped)?,
            size: segment.size - skipped,
            memory_size: segment.memory_size.saturating_sub(skipped),
            ..*segment
        })
    }

    /// Returns the address of the first byte of an executable mapping of `len` bytes at `offset`.
    ///
    /// A mapping starts on a page boundary, and lld and mold pack segments so that one page of the
    /// file belongs to several. So the segment that holds `offset` may be the wrong one, and this
    /// picks the segment that fits the whole mapping best. If two executable segments lie in the
    /// same pages, there is an address for each, in the order in which a loader maps them.
    pub fn mapping_addresses(
        &self,
        FileOffset(offset): FileOffset,
        len: u64,
    ) -> impl Iterator<Item = ElfAddress> {
        let end = offset.saturating_add(len);
        let fit = move |segment: &ElfSegment| {
            let own = segment.offsets();
            let starts_it = |size: &u64| own.start & !(size - 1) == offset;
            let ends_it = |size: &u64| own.end.checked_next_multiple_of(*size) == Some(end);
            let overlap = own.end.min(end).checked_sub(own.start.max(offset))?;
            let is_whole = PAGE_SIZES.iter().any(|size| starts_it(size) && ends_it(size));
            let share = if is_whole { u64::MAX } else { overlap };
            (overlap > 0).then(|| (segment.executable, PAGE_SIZES.iter().any(starts_it), share))
        };
        let best = self.iter().filter_map(fit).max();
        let fitting = self.iter().filter(move |segment| best.is_some() && fit(segment) == best);
        fitting.map(move |s| ElfAddress(s.address.wrapping_sub(s.offset).wrapping_add(offset)))
    }
}

impl Deref for LoadSegments {
    type Target = [ElfSegment];

    fn deref(&self) -> &[ElfSegment] {
        &self.0
    }
}

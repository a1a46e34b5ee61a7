//! A view of a binary's bytes by address, in which the runtime's pointers can be followed.

use std::ops::Range;

use ehbpf_elf::{Elf, ElfAddress, ElfSegment, RecordFormat, abi};

use crate::bytes::u64_at;

/// The most loadable segments that are searched. Real files have a handful, and the limit keeps
/// the scans linear if segments overlap.
const MAX_SEGMENTS: usize = 16;

/// The loadable segments of a 64-bit little-endian file, with its relative relocations.
pub(crate) struct LoadedMemory<'a> {
    pub bytes: &'a [u8],
    /// The segments that lie wholly within `bytes`.
    segments: Vec<ElfSegment>,
    /// The table that `DT_RELA` points to.
    relocations: &'a [u8],
}

impl<'a> LoadedMemory<'a> {
    pub fn of(elf: &Elf<&'a [u8]>) -> Self {
        let is_whole = |segment: &ElfSegment| {
            segment.offsets().end <= elf.size()
                && segment.address.checked_add(segment.size).is_some()
        };
        let segments = elf.loads().iter().take(MAX_SEGMENTS).copied().filter(is_whole).collect();
        let mut memory = Self { bytes: elf.input(), segments, relocations: &[] };
        memory.relocations = memory.find_relocations(elf).unwrap_or_default();
        memory
    }

    fn find_relocations(&self, elf: &Elf<&[u8]>) -> Option<&'a [u8]> {
        let dynamic = elf.dynamic_section().ok()?;
        let ElfAddress(start) = dynamic.address(abi::DT_RELA)?;
        let size = usize::try_from(dynamic.value(abi::DT_RELASZ)?).ok()?;
        self.bytes[self.file_range_from(start)?].get(..size)
    }

    /// Returns the file offsets of the bytes from `address` to the end of its segment.
    pub fn file_range_from(&self, address: u64) -> Option<Range<usize>> {
        let segment = self.segments.iter().find(|s| s.addresses().contains(&address))?;
        let start = segment.offset + (address - segment.address);
        Some(start as usize..segment.offsets().end as usize)
    }

    /// Reads the non-null pointer at `address`. lld stores zero there, and puts the value in a
    /// relocation.
    pub fn pointer_at(&self, address: u64) -> Option<u64> {
        let stored = u64_at(&self.bytes[self.file_range_from(address)?], 0)?;
        if stored != 0 {
            return Some(stored);
        }
        let (_, value) = self.relocated_words().find(|&(place, _)| place == address)?;
        Some(value)
    }

    /// Returns the addresses of the words of writable data whose value is `pointer`.
    pub fn addresses_holding(&self, pointer: u64) -> impl Iterator<Item = u64> {
        let writable = self.segments.iter().filter(|segment| segment.writable);
        let stored = writable.flat_map(|segment| self.words_of(segment));
        self.relocated_words()
            .chain(stored)
            .filter(move |&(_, value)| value == pointer)
            .map(|(address, _)| address)
    }

    /// Returns the address and the stored value of every aligned word in every segment.
    pub fn words(&self) -> impl Iterator<Item = (u64, u64)> {
        self.segments.iter().flat_map(|segment| self.words_of(segment))
    }

    fn words_of(&self, segment: &ElfSegment) -> impl Iterator<Item = (u64, u64)> {
        let padding = segment.address.wrapping_neg() % 8;
        let bytes = &self.bytes[segment.offset as usize..][..segment.size as usize];
        let (words, _) = bytes.get(padding as usize..).unwrap_or(&[]).as_chunks();
        let first = segment.address.wrapping_add(padding);
        let words = words.iter().enumerate();
        words.map(move |(index, word)| (first + 8 * index as u64, u64::from_le_bytes(*word)))
    }

    /// Returns the address and the value of each word that a relative relocation fills in.
    fn relocated_words(&self) -> impl Iterator<Item = (u64, u64)> {
        let all = RecordFormat::LITTLE_ENDIAN_64.relocations(self.relocations);
        all.filter(|relocation| relocation.symbol == 0).map(|r| (r.address, r.addend))
    }
}

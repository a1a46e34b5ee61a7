//! A unit's header and root entry, which give the other entries their meaning.

use std::io;
use std::ops::Range;

use gimli::{Abbreviations, DebugAddr, DebugAddrBase};
use gimli::{Encoding, EntriesRaw, RangeLists, Reader, UnitOffset};

use super::entry::{AddressValue, DebugEntry, RangeList, StringValue};
use super::sections::DwarfSections;
use super::{Slice, abbreviations};
use crate::error::malformed;
use crate::limits::ReadBudget;

const MAX_ENTRY_BYTES: u64 = 2 << 20;
/// The most address ranges in one unit. Entries can share a range list, so a small unit can claim
/// any number.
pub(super) const MAX_RANGES: usize = 1 << 23;

pub(super) struct DwarfUnit {
    /// The offsets that the unit spans in `.debug_info`.
    pub extent: Range<u64>,
    pub first_entry: u64,
    pub encoding: Encoding,
    pub root: DebugEntry,
    pub base_address: u64,
    /// The base that is added to the offsets of range lists. Only the split units of DWARF 4 have
    /// one.
    pub ranges_offset: usize,
    pub held_bytes: usize,
    abbreviations: Abbreviations,
}

struct UnitHeader {
    encoding: Encoding,
    abbreviations: usize,
    split_id: Option<u64>,
}

/// Parses a unit header. gimli's parser is not used, because it needs the whole unit in memory.
fn parse_header(input: &mut Slice) -> gimli::Result<UnitHeader> {
    let (_, format) = input.read_initial_length()?;
    let version = input.read_u16()?;
    let (abbreviations, address_size);
    let mut split_id = None;
    match version {
        2..=4 => {
            abbreviations = input.read_offset(format)?;
            address_size = input.read_address_size()?;
        }
        5 => {
            let kind = gimli::DwUt(input.read_u8()?);
            address_size = input.read_address_size()?;
            abbreviations = input.read_offset(format)?;
            match kind {
                gimli::DW_UT_skeleton | gimli::DW_UT_split_compile => {
                    split_id = Some(input.read_u64()?)
                }
                gimli::DW_UT_type | gimli::DW_UT_split_type => {
                    input.skip(8 + usize::from(format.word_size()))?
                }
                _ => {}
            }
        }
        _ => return Err(gimli::Error::UnknownVersion(version.into())),
    }
    let encoding = Encoding { format, version, address_size };
    Ok(UnitHeader { encoding, abbreviations, split_id })
}

impl DwarfUnit {
    pub fn parse(
        sections: &DwarfSections,
        offset: u64,
        budget: &mut ReadBudget,
    ) -> io::Result<Self> {
        let size = sections.record_size(&sections.info, offset)?;
        let bytes = sections.info.read(offset, size.min(64))?;
        let mut input = sections.slice(&bytes);
        let header = parse_header(&mut input).map_err(malformed)?;
        let tables = sections.whole(&sections.abbreviations);
        let (abbreviations, held_bytes) =
            abbreviations::parse(tables, header.abbreviations, budget)?;
        let mut unit = Self {
            extent: offset..offset + size,
            first_entry: offset + (bytes.len() - input.len()) as u64,
            encoding: header.encoding,
            root: DebugEntry::default(),
            base_address: 0,
            ranges_offset: 0,
            held_bytes,
            abbreviations,
        };
        unit.root = unit.entry(sections, unit.first_entry)?;
        unit.root.split_id = header.split_id.or(unit.root.split_id);
        // This fails for a split unit, which gets its base address from its skeleton later.
        let low = unit.root.low.and_then(|low| unit.address(sections, low).ok());
        unit.base_address = low.unwrap_or(0);
        Ok(unit)
    }

    /// Returns a reader of the entries in `bytes`, which start at `offset` in the section. The
    /// offsets that the reader reports count from the start of the section too.
    pub fn entries<'a>(&self, bytes: Slice<'a>, offset: u64) -> EntriesRaw<'_, Slice<'a>> {
        EntriesRaw::new(bytes, self.encoding, &self.abbreviations, UnitOffset(offset as usize))
    }

    /// Reads the one entry at `offset` in the section.
    pub fn entry(&self, sections: &DwarfSections, offset: u64) -> io::Result<DebugEntry> {
        if !(self.first_entry..self.extent.end).contains(&offset) {
            return Err(malformed("a reference leads out of its unit"));
        }
        let mut window = 512;
        loop {
            let bytes = sections.info.read(offset, window.min(self.extent.end - offset))?;
            let mut entries = self.entries(sections.slice(&bytes), offset);
            let entry = entries.read_abbreviation().and_then(|abbreviation| {
                abbreviation
                    .map_or(Ok(DebugEntry::default()), |a| DebugEntry::read(&mut entries, a))
            });
            match entry {
                Err(gimli::Error::UnexpectedEof(_)) if window < MAX_ENTRY_BYTES => window *= 8,
                entry => return entry.map_err(malformed),
            }
        }
    }

    pub fn text(
        &self,
        text: &StringValue,
        sections: &DwarfSections,
        supplement: Option<&DwarfSections>,
    ) -> io::Result<String> {
        let &StringValue::Index(index) = text else {
            return sections.text(text, supplement);
        };
        let format = self.encoding.format;
        let size = u64::from(format.word_size());
        // A split unit has no `DW_AT_str_offsets_base`. Its table starts after the section's
        // header, which only DWARF 5 has.
        let header = if self.encoding.version >= 5 { 2 * size } else { 0 };
        let base = self.root.string_offsets_base.unwrap_or(header);
        let bytes =
            sections.string_offsets.read(base.saturating_add(index.saturating_mul(size)), size)?;
        let offset = sections.slice(&bytes).read_offset(format).map_err(malformed)?;
        Ok(sections.strings.string(offset as u64)?)
    }

    fn address_base(&self) -> DebugAddrBase {
        DebugAddrBase(self.root.address_base.unwrap_or(0))
    }

    fn address(&self, sections: &DwarfSections, address: AddressValue) -> gimli::Result<u64> {
        match address {
            AddressValue::Direct(address) | AddressValue::Length(address) => Ok(address),
            AddressValue::Index(index) => DebugAddr::from(sections.whole(&sections.addresses))
                .get_address(
                    self.encoding.address_size,
                    self.address_base(),
                    gimli::DebugAddrIndex(index),
                ),
        }
    }

    /// Appends the address ranges of `entry`.
    pub fn ranges(
        &self,
        sections: &DwarfSections,
        entry: &DebugEntry,
        ranges: &mut Vec<Range<u64>>,
        budget: &mut ReadBudget,
    ) -> io::Result<()> {
        let mut read = 0;
        let result = self.read_ranges(sections, entry, ranges, &mut read);
        budget.spend(read * size_of::<Range<u64>>())?;
        result.map_err(malformed)
    }

    /// Appends the address ranges of an entry whose list seems to end at once. gcc may begin a list
    /// with empty ranges, and before DWARF 5 one at address 0 looks like the end of the list.
    pub fn ranges_after_false_end(
        &self,
        sections: &DwarfSections,
        entry: &DebugEntry,
        ranges: &mut Vec<Range<u64>>,
        budget: &mut ReadBudget,
    ) -> io::Result<()> {
        const MAX_EMPTY_RANGES: usize = 4;
        let (Some(RangeList::Offset(offset)), ..5) = (entry.ranges, self.encoding.version) else {
            return Ok(());
        };
        let size = 2 * usize::from(self.encoding.address_size);
        let list = sections.whole(&sections.ranges).slice();
        let list = list.get(offset.saturating_add(self.ranges_offset)..).unwrap_or_default();
        let pairs = list.chunks_exact(size).take(MAX_EMPTY_RANGES);
        let empty = pairs.take_while(|pair| pair.iter().all(|&byte| byte == 0)).count();
        let rest = Some(RangeList::Offset(offset.saturating_add(empty * size)));
        self.ranges(sections, &DebugEntry { ranges: rest, ..DebugEntry::default() }, ranges, budget)
    }

    /// Appends the address ranges of `entry`, and adds the number of list entries to `read`. A list
    /// may have any number of entries that give no range, and they cost time too.
    fn read_ranges(
        &self,
        sections: &DwarfSections,
        entry: &DebugEntry,
        ranges: &mut Vec<Range<u64>>,
        read: &mut usize,
    ) -> gimli::Result<()> {
        let Some(list) = entry.ranges else {
            if let (Some(low), Some(high)) = (entry.low, entry.high) {
                let start = self.address(sections, low)?;
                ranges.push(match high {
                    AddressValue::Length(length) => start..start.saturating_add(length),
                    high => start..self.address(sections, high)?,
                });
            }
            return Ok(());
        };
        let section = match self.encoding.version {
            5.. => sections.whole(&sections.range_lists),
            _ => sections.whole(&sections.ranges),
        };
        let lists = RangeLists::new(section.into(), section.into());
        let offset = match list {
            RangeList::Offset(offset) => {
                gimli::RangeListsOffset(offset.saturating_add(self.ranges_offset))
            }
            RangeList::Index(index) => {
                let split = gimli::DwarfFileType::Dwo;
                let implied =
                    gimli::DebugRngListsBase::default_for_encoding_and_file(self.encoding, split);
                let base = self.root.ranges_base.map_or(implied, gimli::DebugRngListsBase);
                // Clamp the index, because gimli multiplies it without checking for overflow.
                let index = gimli::DebugRngListsIndex(index.min(section.len()));
                lists.get_offset(self.encoding, base, index)?
            }
        };
        let addresses = sections.whole(&sections.addresses).into();
        let mut list = lists.ranges(
            offset,
            self.encoding,
            self.base_address,
            &addresses,
            self.address_base(),
        )?;
        while let Some(raw) = list.next_raw()?.filter(|_| ranges.len() <= MAX_RANGES) {
            *read += 1;
            ranges.extend(list.convert_raw(raw)?.map(|range| range.begin..range.end));
        }
        Ok(())
    }
}

//! Maps an address to the unit that covers it.

use std::collections::BTreeSet;
use std::io;

use gimli::DebugAranges;

use super::CodeRanges;
use super::info::DebugInfo;
use super::unit::{DwarfUnit, MAX_RANGES};
use crate::byte_source::SectionData;
use crate::elf_file::ElfFile;
use crate::error::{WarningList, malformed};
use crate::intervals::{AddressInterval, IntervalMap};

pub(super) struct UnitIndex {
    units: IntervalMap<u64>,
    /// The offsets of the units that `.debug_aranges` lists. It is `None` once the other units have
    /// been added too.
    listed: Option<BTreeSet<u64>>,
}

impl UnitIndex {
    pub fn from_aranges(elf: &ElfFile, code: &CodeRanges, warnings: &mut WarningList) -> Self {
        let mut layers = Vec::new();
        let read = read_aranges(elf, code, &mut layers);
        warnings.check(&elf.path, "the rest of .debug_aranges", read);
        // Several units may claim an inline function. The linker kept the first unit's copy, so
        // that must win.
        layers.reverse();
        Self {
            units: IntervalMap::from_layers(&layers),
            listed: Some(layers.iter().map(|layer| layer.value).collect()),
        }
    }

    pub fn find(
        &mut self,
        address: u64,
        until: &mut u64,
        info: &mut DebugInfo,
        code: &CodeRanges,
        warnings: &mut WarningList,
    ) -> Option<u64> {
        if self.units.get(address).is_none() && code.has(address) {
            self.complete(info, code, warnings);
        }
        self.units.find(address, until)
    }

    /// Adds the units that `.debug_aranges` leaves out, which are all those from clang and Go.
    pub fn complete(
        &mut self,
        info: &mut DebugInfo,
        code: &CodeRanges,
        warnings: &mut WarningList,
    ) -> &IntervalMap<u64> {
        let Some(listed) = self.listed.take() else {
            return &self.units;
        };
        let (mut layers, mut offset, mut budget) = (Vec::new(), 0, info.sections.budget());
        while offset < info.sections.info.len() && !budget.is_spent() && layers.len() < MAX_RANGES {
            let end = info.unit_end(offset);
            let end = info.check(offset, end, warnings);
            if end.is_some() && !listed.contains(&offset) {
                let mut ranges = Vec::new();
                let read = DwarfUnit::parse(&info.sections, offset, &mut budget).and_then(|unit| {
                    unit.ranges(&info.sections, &unit.root, &mut ranges, &mut budget)
                });
                info.check(offset, read, warnings);
                let kept = ranges.iter().filter(|range| code.has(range.start));
                layers.extend(kept.map(|range| AddressInterval {
                    start: range.start,
                    end: range.end,
                    value: offset,
                }));
            }
            // After a corrupt length, go on at the next unit that `.debug_aranges` lists.
            let known = listed.range(offset + 1..).next().copied();
            offset = end.unwrap_or(u64::MAX).min(known.unwrap_or(u64::MAX));
        }
        layers.reverse();
        layers.extend(self.units.iter());
        self.units = IntervalMap::from_layers(&layers);
        &self.units
    }
}

fn read_aranges(
    elf: &ElfFile,
    code: &CodeRanges,
    layers: &mut Vec<AddressInterval<u64>>,
) -> io::Result<()> {
    let bytes = elf.contents_named(".debug_aranges").and_then(SectionData::into_bytes)?;
    let mut headers = DebugAranges::new(&bytes, elf.endian()).headers();
    while let Some(header) = headers.next().map_err(malformed)? {
        let mut entries = header.entries();
        while let Ok(Some(entry)) = entries.next() {
            let gimli::Range { begin: start, end } = entry.range();
            if code.has(start) {
                let value = header.debug_info_offset().0 as u64;
                layers.push(AddressInterval { start, end, value });
            }
        }
    }
    Ok(())
}

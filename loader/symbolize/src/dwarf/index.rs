//! Maps an address to the unit that covers it.

use std::collections::{BTreeMap, BTreeSet};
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
    /// For each unit with a range that starts at address 0, the end of the longest such range. They
    /// are left out of `units`, and are recorded only if a function lies there.
    pub claims_to_zero: BTreeMap<u64, u64>,
}

impl UnitIndex {
    pub fn from_aranges(elf: &ElfFile, code: &CodeRanges, warnings: &mut WarningList) -> Self {
        let mut layers = Vec::new();
        let read = read_aranges(elf, code, &mut layers);
        warnings.check(&elf.path, "the rest of .debug_aranges", read);
        // Several units may claim an inline function. The linker kept the first unit's copy, so
        // that must win.
        layers.reverse();
        let mut claims_to_zero = BTreeMap::new();
        let listed = Some(layers.iter().map(|layer| layer.value).collect());
        move_claims_to_zero(&mut layers, &mut claims_to_zero);
        Self { units: IntervalMap::from_layers(&layers), listed, claims_to_zero }
    }

    /// Gives a unit the addresses below `end` that no other unit covers.
    pub fn add_unit_at_zero(&mut self, offset: u64, end: u64) {
        let mut layers = vec![AddressInterval { start: 0, end, value: offset }];
        layers.extend(self.units.iter());
        self.units = IntervalMap::from_layers(&layers);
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
                let kept = ranges.iter().filter(|range| code.may_have(range.start));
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
        move_claims_to_zero(&mut layers, &mut self.claims_to_zero);
        layers.reverse();
        layers.extend(self.units.iter());
        self.units = IntervalMap::from_layers(&layers);
        &self.units
    }
}

fn move_claims_to_zero(layers: &mut Vec<AddressInterval<u64>>, claims: &mut BTreeMap<u64, u64>) {
    for layer in layers.extract_if(.., |layer| layer.start == 0) {
        let end = claims.entry(layer.value).or_default();
        *end = layer.end.max(*end);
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
            if code.may_have(start) {
                let value = header.debug_info_offset().0 as u64;
                layers.push(AddressInterval { start, end, value });
            }
        }
    }
    Ok(())
}

//! The units of one `.debug_info` section.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use foldhash::HashMap;

use super::sections::DwarfSections;
use super::unit::DwarfUnit;
use crate::error::WarningList;
use crate::limits::ReadBudget;

/// The most units whose headers are cached. Their abbreviations take much memory, and are quick to
/// parse again.
const CACHED_UNITS: usize = 64;
const CACHED_BYTES: usize = 32 << 20;
/// Each reference that is followed raises the budget as this much input would, so that a long-lived
/// symbolizer doesn't use the budget up in normal use.
const REFERENCE_BYTES: u64 = 256;

pub(super) struct DebugInfo {
    pub sections: DwarfSections,
    /// The start and end of every unit seen so far.
    extents: BTreeMap<u64, u64>,
    units: HashMap<u64, Arc<DwarfUnit>>,
    /// The budget for parsing the units that references lead to.
    budget: ReadBudget,
}

impl DebugInfo {
    pub fn new(sections: DwarfSections) -> Self {
        let budget = sections.budget();
        Self { sections, extents: BTreeMap::new(), units: HashMap::default(), budget }
    }

    pub fn held_bytes(&self) -> usize {
        self.sections.held_bytes() + self.unit_bytes()
    }

    pub fn unit_bytes(&self) -> usize {
        self.units.values().map(|unit| unit.held_bytes).sum()
    }

    pub fn unit(&mut self, offset: u64, budget: &mut ReadBudget) -> io::Result<Arc<DwarfUnit>> {
        match self.units.get(&offset) {
            Some(unit) => Ok(unit.clone()),
            None => Ok(self.insert(DwarfUnit::parse(&self.sections, offset, budget)?)),
        }
    }

    pub fn insert(&mut self, unit: DwarfUnit) -> Arc<DwarfUnit> {
        if self.units.len() >= CACHED_UNITS || self.unit_bytes() > CACHED_BYTES {
            self.units.clear();
        }
        let unit = Arc::new(unit);
        self.extents.insert(unit.extent.start, unit.extent.end);
        self.units.insert(unit.extent.start, unit.clone());
        unit
    }

    /// Returns the offset at which the unit at `offset` ends and the next begins.
    pub fn unit_end(&mut self, offset: u64) -> io::Result<u64> {
        let end = offset + self.sections.record_size(&self.sections.info, offset)?;
        self.extents.insert(offset, end);
        Ok(end)
    }

    /// Returns the unit that contains the entry at this offset.
    pub fn unit_around(&mut self, entry: u64) -> io::Result<Arc<DwarfUnit>> {
        let known = self.extents.range(..=entry).next_back();
        let (mut start, mut end) = known.map_or((0, 0), |(&start, &end)| (start, end));
        while end <= entry {
            (start, end) = (end, self.unit_end(end)?);
        }
        self.budget.extend(REFERENCE_BYTES);
        if let Some(unit) = self.units.get(&start) {
            return Ok(unit.clone());
        }
        let unit = DwarfUnit::parse(&self.sections, start, &mut self.budget)?;
        Ok(self.insert(unit))
    }

    /// Returns the value of `result`. If it is an error, adds a warning about the unit at `offset`.
    pub fn check<T>(
        &self,
        offset: u64,
        result: io::Result<T>,
        warnings: &mut WarningList,
    ) -> Option<T> {
        if result.is_ok() {
            return result.ok();
        }
        let what = format!("corrupt DWARF in the unit at {offset:#x}");
        warnings.check(&self.sections.path, &what, result)
    }
}

//! The units of one `.debug_info` section.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use foldhash::HashMap;

use super::sections::Sections;
use super::unit::Unit;
use crate::error::Warnings;
use crate::limits::Budget;

/// A unit's abbreviations are bulky, and quick to parse again.
const CACHED_UNITS: usize = 64;
const CACHED_BYTES: usize = 32 << 20;
/// What each reference that is followed counts as, so that years of them never use the budget up.
const REFERENCE_BYTES: u64 = 256;

pub(super) struct Info {
    pub sections: Sections,
    /// The start and end of every unit seen so far.
    extents: BTreeMap<u64, u64>,
    units: HashMap<u64, Arc<Unit>>,
    /// For the units that references lead to.
    budget: Budget,
}

impl Info {
    pub fn new(sections: Sections) -> Self {
        let budget = sections.budget();
        Self { sections, extents: BTreeMap::new(), units: HashMap::default(), budget }
    }

    pub fn held_bytes(&self) -> usize {
        self.sections.held_bytes() + self.unit_bytes()
    }

    pub fn unit_bytes(&self) -> usize {
        self.units.values().map(|unit| unit.held_bytes).sum()
    }

    pub fn unit(&mut self, offset: u64, budget: &mut Budget) -> io::Result<Arc<Unit>> {
        match self.units.get(&offset) {
            Some(unit) => Ok(unit.clone()),
            None => Ok(self.insert(Unit::parse(&self.sections, offset, budget)?)),
        }
    }

    pub fn insert(&mut self, unit: Unit) -> Arc<Unit> {
        if self.units.len() >= CACHED_UNITS || self.unit_bytes() > CACHED_BYTES {
            self.units.clear();
        }
        let unit = Arc::new(unit);
        self.extents.insert(unit.extent.start, unit.extent.end);
        self.units.insert(unit.extent.start, unit.clone());
        unit
    }

    /// Where the unit at `offset` ends and the next begins.
    pub fn unit_end(&mut self, offset: u64) -> io::Result<u64> {
        let end = offset + self.sections.record_size(&self.sections.info, offset)?;
        self.extents.insert(offset, end);
        Ok(end)
    }

    pub fn unit_around(&mut self, entry: u64) -> io::Result<Arc<Unit>> {
        let known = self.extents.range(..=entry).next_back();
        let (mut start, mut end) = known.map_or((0, 0), |(&start, &end)| (start, end));
        while end <= entry {
            (start, end) = (end, self.unit_end(end)?);
        }
        self.budget.extend(REFERENCE_BYTES);
        if let Some(unit) = self.units.get(&start) {
            return Ok(unit.clone());
        }
        let unit = Unit::parse(&self.sections, start, &mut self.budget)?;
        Ok(self.insert(unit))
    }

    /// The value, or a warning about the unit at `offset`.
    pub fn check<T>(
        &self,
        offset: u64,
        result: io::Result<T>,
        warnings: &mut Warnings,
    ) -> Option<T> {
        if result.is_ok() {
            return result.ok();
        }
        let what = format!("corrupt DWARF in the unit at {offset:#x}");
        warnings.check(&self.sections.path, &what, result)
    }
}

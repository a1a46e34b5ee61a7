//! Finds the unit of a function that really lies at address 0. Linkers move every function that
//! they drop to that address, so many units may claim it.

use std::sync::Arc;

use super::Dwarf;
use crate::error::WarningList;

/// The function at address 0, as its symbol or its FDE gives it.
pub(crate) struct FunctionAtZero {
    pub size: u64,
    pub name: Option<Arc<str>>,
}

impl Dwarf {
    /// Gives the code at address 0 to the unit that describes `function`, if only one does.
    pub(super) fn index_unit_at_zero(
        &mut self,
        function: &FunctionAtZero,
        warnings: &mut WarningList,
    ) {
        self.index.complete(&mut self.info, &self.code, warnings);
        let mut matches = Vec::new();
        for (offset, end) in std::mem::take(&mut self.index.claims_to_zero) {
            if end >= function.size
                && let Some(name) = self.name_at_zero(offset, warnings)
            {
                matches.push((offset, end, name));
            }
        }
        if matches.len() > 1 {
            matches.retain(|(.., name)| *name == function.name);
        }
        if let [(offset, end, _)] = matches[..] {
            self.index.add_unit_at_zero(offset, end);
        }
    }

    /// Returns `None` unless the unit at `offset` has a function of the right size at address 0.
    /// Otherwise it returns that function's name, if it has one.
    fn name_at_zero(
        &mut self,
        offset: u64,
        warnings: &mut WarningList,
    ) -> Option<Option<Arc<str>>> {
        self.load_unit(offset, warnings);
        let unit = self.units.get_mut(&offset)?;
        let entry = unit.scopes.function_at(0)?.entry;
        let info = unit.split.as_mut().unwrap_or(&mut self.info);
        Some(unit.names.of(entry, info, self.supplement.as_mut()).ok().flatten())
    }
}

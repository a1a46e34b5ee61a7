//! A unit's functions and inlined calls, by address.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use super::CodeRanges;
use super::entry::DebugEntry;
use super::lines::NO_FILE;
use super::sections::DwarfSections;
use super::unit::{DwarfUnit, MAX_RANGES};
use crate::error::malformed;
use crate::frame::MAX_INLINE_DEPTH;
use crate::intervals::{AddressInterval, IntervalMap};
use crate::limits::ReadBudget;

#[derive(Default)]
pub(super) struct Scopes {
    scopes: Vec<FunctionScope>,
    innermost: IntervalMap<u32>,
}

/// A function that has code, or an inlined call.
#[derive(Clone, Copy)]
pub(super) struct FunctionScope {
    /// The offset of the scope's entry in `.debug_info`.
    pub entry: u64,
    pub start: u64,
    pub call_file: u32,
    pub call_line: u32,
    /// For an inlined call, the index of the scope that it is inlined into.
    caller: Option<u32>,
}

impl Scopes {
    pub fn parse(
        unit: &DwarfUnit,
        sections: &DwarfSections,
        code: &CodeRanges,
        budget: &mut ReadBudget,
    ) -> io::Result<Self> {
        let bytes = sections.info.read(unit.first_entry, unit.extent.end - unit.first_entry)?;
        let mut entries = unit.entries(sections.slice(&bytes), unit.first_entry);
        let (mut scopes, mut layers, mut ranges) = (Vec::new(), Vec::new(), Vec::new());
        // The depth of each function entry around the current one, and its scope if it has code.
        let mut enclosing: Vec<(isize, Option<u32>)> = Vec::new();
        let mut room = MAX_RANGES;
        // The scopes of the functions at address 0, and of the calls that are inlined in them.
        let (mut scopes_at_zero, mut functions_at_zero) = (BTreeSet::new(), 0);
        while !entries.is_empty() {
            let (offset, depth) = (entries.next_offset().0 as u64, entries.next_depth());
            let Some(abbreviation) = entries.read_abbreviation().map_err(malformed)? else {
                continue;
            };
            while enclosing.pop_if(|(outer, _)| *outer >= depth).is_some() {}
            let inlined = abbreviation.tag() == gimli::DW_TAG_inlined_subroutine;
            if !inlined && abbreviation.tag() != gimli::DW_TAG_subprogram {
                entries.skip_attributes(abbreviation.attributes()).map_err(malformed)?;
                continue;
            }
            let caller = enclosing.last().and_then(|outer| outer.1).filter(|_| inlined);
            let has_code = abbreviation.attributes().iter().any(|attribute| {
                matches!(attribute.name(), gimli::DW_AT_low_pc | gimli::DW_AT_ranges)
            });
            if enclosing.len() >= MAX_INLINE_DEPTH {
                return Err(malformed(format!(
                    "functions are nested more than {MAX_INLINE_DEPTH} deep"
                )));
            }
            let is_abstract = if inlined { caller.is_none() } else { !has_code };
            if is_abstract {
                entries.skip_attributes(abbreviation.attributes()).map_err(malformed)?;
                enclosing.push((depth, None));
                continue;
            }
            let entry = DebugEntry::read(&mut entries, abbreviation).map_err(malformed)?;
            ranges.clear();
            unit.ranges(sections, &entry, &mut ranges, budget)?;
            let is_caller_at_zero = caller.is_some_and(|caller| scopes_at_zero.contains(&caller));
            if is_caller_at_zero && ranges.is_empty() {
                unit.ranges_after_false_end(sections, &entry, &mut ranges, budget)?;
            }
            room = room.checked_sub(ranges.len()).ok_or_else(|| malformed("too many ranges"))?;
            // Of the functions that claim address 0, only one of the right size can be there.
            let is_at_zero = |range: &Range<u64>| match caller {
                Some(_) => is_caller_at_zero,
                None => code.size_at_zero == Some(range.end),
            };
            ranges.retain(|range| code.has(range.start) || range.start == 0 && is_at_zero(range));
            let value = scopes.len() as u32;
            if is_caller_at_zero || ranges.iter().any(|range| range.start == 0) {
                scopes_at_zero.insert(value);
                functions_at_zero += usize::from(!inlined);
            }
            let is_kept = inlined || !ranges.is_empty();
            enclosing.push((depth, is_kept.then_some(value)));
            if is_kept {
                let narrow = |number: Option<u64>| u32::try_from(number?).ok();
                scopes.push(FunctionScope {
                    entry: offset,
                    start: ranges.first().map_or(0, |range| range.start),
                    call_file: narrow(entry.call_file).unwrap_or(NO_FILE),
                    call_line: narrow(entry.call_line).unwrap_or(0),
                    caller,
                });
                layers.extend(ranges.iter().map(|range| AddressInterval {
                    start: range.start,
                    end: range.end,
                    value,
                }));
            }
        }
        if functions_at_zero > 1 {
            // All but one were dropped by the linker, and their lines can't be told apart.
            layers.retain(|layer| Some(layer.start) >= code.size_at_zero);
        }
        scopes.shrink_to_fit();
        let innermost = IntervalMap::from_layers(&layers);
        Ok(Self { scopes, innermost })
    }

    /// Returns the innermost scope at `address`. Lowers `until` to the next address at which it
    /// changes.
    pub fn find(&self, address: u64, until: &mut u64) -> Option<FunctionScope> {
        Some(self.scopes[self.innermost.find(address, until)? as usize])
    }

    /// Returns the function, not an inlined call, that has code at `address`.
    pub fn function_at(&self, address: u64) -> Option<FunctionScope> {
        let innermost = self.find(address, &mut { u64::MAX });
        std::iter::successors(innermost, |&scope| self.caller(scope)).last()
    }

    /// Returns whether the code of one of the functions ends at `end`.
    pub fn function_ends_at(&self, end: u64) -> bool {
        let entry_at = |address| self.function_at(address).map(|function| function.entry);
        let last = end.checked_sub(1).and_then(entry_at);
        last.is_some() && last != entry_at(end)
    }

    pub fn caller(&self, scope: FunctionScope) -> Option<FunctionScope> {
        Some(self.scopes[scope.caller? as usize])
    }

    pub fn is_empty(&self) -> bool {
        self.scopes.is_empty()
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.scopes.as_slice()) + size_of_val(self.innermost.iter().as_slice())
    }
}

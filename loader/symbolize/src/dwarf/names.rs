//! Finds the name of a function's entry, which is often held by another entry that it refers to.

use std::io;
use std::sync::Arc;

use foldhash::HashMap;

use super::entry::{EntryLocation, EntryReference};
use super::info::DebugInfo;
use crate::demangle::demangle_mangled;

/// The most references that are followed. It takes two to get from an inlined call to its abstract
/// instance, and on to a declaration.
const MAX_HOPS: usize = 16;

/// The names that have been found for one unit. Each is cached under every entry that was visited
/// on the way to it.
#[derive(Default)]
pub(super) struct NameCache(HashMap<EntryLocation, Option<Arc<str>>>);

impl NameCache {
    /// Returns the name of the function whose entry is at the offset `entry`.
    ///
    /// A mangled linkage name is preferred, because it includes the scope. A linkage name that
    /// isn't mangled is an assembler label, such as glibc's `__GI_abort`, so the name in the source
    /// is used.
    pub fn of(
        &mut self,
        entry: u64,
        info: &mut DebugInfo,
        mut supplement: Option<&mut DebugInfo>,
    ) -> io::Result<Option<Arc<str>>> {
        let mut place = EntryLocation { offset: entry, in_supplement: false };
        let (mut passed, mut best) = (Vec::new(), None);
        while passed.len() < MAX_HOPS {
            if let Some(known) = self.0.get(&place) {
                best = known.clone().or(best);
                break;
            }
            passed.push(place);
            let (own, other) = match (place.in_supplement, supplement.as_deref_mut()) {
                (false, other) => (&mut *info, other.map(|other| &other.sections)),
                (true, Some(supplement)) => (supplement, None),
                (true, None) => break,
            };
            let unit = own.unit_around(place.offset)?;
            let entry = unit.entry(&own.sections, place.offset)?;
            let text = |text| unit.text(&text, &own.sections, other);
            let linkage_name = entry.linkage_name.map(text).transpose()?;
            if let Some(name) = linkage_name.as_deref().and_then(demangle_mangled) {
                best = Some(name.into());
                break;
            }
            let name = entry.name.map(text).transpose()?.or(linkage_name);
            best = name.filter(|name| !name.is_empty()).map(Arc::from).or(best);
            match entry.origin {
                Some(EntryReference::Unit(offset)) => {
                    place.offset = unit.extent.start.saturating_add(offset)
                }
                Some(EntryReference::Section(offset)) => place.offset = offset,
                Some(EntryReference::Supplement(offset)) => {
                    place = EntryLocation { offset, in_supplement: true }
                }
                None => break,
            }
        }
        self.0.extend(passed.into_iter().map(|place| (place, best.clone())));
        Ok(best)
    }
}

//! The name of a function's entry, which is often held by another entry.

use std::io;
use std::sync::Arc;

use foldhash::HashMap;

use super::entry::Reference;
use super::info::Info;
use crate::demangle::demangle_mangled;

/// From an inlined call to its abstract instance, and on to a declaration, takes two.
const MAX_HOPS: usize = 16;

/// The names found for one unit, by the entries that were passed on the way to them.
#[derive(Default)]
pub(super) struct Names(HashMap<Place, Option<Arc<str>>>);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place {
    offset: u64,
    in_supplement: bool,
}

impl Names {
    /// A mangled linkage name is best, as it has the scope. Any other is an assembler label, such
    /// as glibc's `__GI_abort`, and the name in the source is better.
    pub fn of(
        &mut self,
        entry: u64,
        info: &mut Info,
        mut supplement: Option<&mut Info>,
    ) -> io::Result<Option<Arc<str>>> {
        let mut place = Place { offset: entry, in_supplement: false };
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
                Some(Reference::Unit(offset)) => {
                    place.offset = unit.extent.start.saturating_add(offset)
                }
                Some(Reference::Section(offset)) => place.offset = offset,
                Some(Reference::Supplement(offset)) => {
                    place = Place { offset, in_supplement: true }
                }
                None => break,
            }
        }
        self.0.extend(passed.into_iter().map(|place| (place, best.clone())));
        Ok(best)
    }
}

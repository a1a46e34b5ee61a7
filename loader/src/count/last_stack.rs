//! Caches the user frames of the last stack, since the next stack mostly shares its outer frames.

use crate::process::{AddressSpace, RuntimeAddress, SpaceId, StackFrame};
use crate::profile::LocationId;

#[derive(Default)]
pub struct LastStack {
    space: SpaceId,
    /// The frames, outermost first. The list stops before JIT code, whose locations depend on the
    /// process and the time.
    frames: Vec<(RuntimeAddress, LocationId)>,
}

impl LastStack {
    /// Appends the location of each of `addresses`, innermost first. It calls `locate` only for the
    /// frames that the last stack doesn't share.
    pub fn locate<'a>(
        &mut self,
        space: &'a AddressSpace,
        addresses: &[RuntimeAddress],
        locations: &mut Vec<LocationId>,
        mut locate: impl FnMut(StackFrame<'a>) -> LocationId,
    ) {
        if !space.mappings().has_id(&self.space) {
            self.space = space.mappings().id();
            self.frames.clear();
        }
        let pairs = self.frames.iter().zip(addresses.iter().rev());
        let shared = pairs.take_while(|((known, _), address)| known == *address).count();
        self.frames.truncate(shared);
        let (first, inner) = (locations.len(), &addresses[..addresses.len() - shared]);
        locations.extend(inner.iter().map(|&address| locate(space.frame(address))));
        locations.extend(self.frames.iter().rev().map(|&(_, location)| location));

        let is_in_binary = |&(address, _): &(RuntimeAddress, _)| {
            matches!(space.frame(address), StackFrame::Native { .. })
        };
        let new = inner.iter().copied().zip(locations[first..].iter().copied());
        self.frames.extend(new.rev().take_while(is_in_binary));
    }
}

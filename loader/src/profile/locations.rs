//! A profile's locations. Every frame of every new stack is looked up here while the CPU's caches
//! are cold, so the tables are kept small.

use std::ops::Index;

use cranelift_entity::{PrimaryMap, SecondaryMap};
use foldhash::HashMap;

use super::{Location, LocationId, ModuleId};

#[derive(Clone, Debug, Default)]
pub(super) struct Locations {
    all: PrimaryMap<LocationId, Location>,
    by_module: SecondaryMap<ModuleId, OfModule>,
}

#[derive(Clone, Debug, Default)]
struct OfModule {
    in_order: Vec<LocationId>,
    /// The locations that have a 32-bit address and no variant, as those of files do. An entry
    /// takes only eight bytes.
    small: HashMap<u32, LocationId>,
    others: HashMap<(u64, u64), LocationId>,
}

impl Locations {
    pub fn push(&mut self, location: Location) -> LocationId {
        let id = self.all.push(location);
        self.by_module[location.module].in_order.push(id);
        id
    }

    /// Interns a location. `variant` tells apart several locations with one address, and is
    /// otherwise 0.
    pub fn intern(&mut self, location: Location, variant: u64) -> LocationId {
        let OfModule { in_order, small, others } = &mut self.by_module[location.module];
        let add = || {
            let id = self.all.push(location);
            in_order.push(id);
            id
        };
        match (u32::try_from(location.address), variant) {
            (Ok(address), 0) => *small.entry(address).or_insert_with(add),
            _ => *others.entry((location.address, variant)).or_insert_with(add),
        }
    }

    pub fn set_address(&mut self, id: LocationId, address: u64) {
        self.all[id].address = address;
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (LocationId, &Location)> {
        self.all.iter()
    }

    pub fn in_module(&self, module: ModuleId) -> &[LocationId] {
        &self.by_module[module].in_order
    }
}

impl Index<LocationId> for Locations {
    type Output = Location;

    fn index(&self, id: LocationId) -> &Location {
        &self.all[id]
    }
}

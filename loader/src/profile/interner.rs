//! A set that hands out small ids for its values.

use std::hash::Hash;
use std::marker::PhantomData;
use std::ops::Index;

use cranelift_entity::EntityRef;
use foldhash::fast::RandomState;
use indexmap::{Equivalent, IndexSet};

/// Holds each distinct `V` once. Ids count from 0 in the order of arrival.
#[derive(Clone, Debug)]
pub(crate) struct Interner<Id, V> {
    values: IndexSet<V, RandomState>,
    id: PhantomData<Id>,
}

impl<Id: EntityRef, V: Hash + Eq> Interner<Id, V> {
    pub fn intern(&mut self, value: V) -> Id {
        Id::new(self.values.insert_full(value).0)
    }

    pub fn find(&self, value: &(impl Hash + Equivalent<V> + ?Sized)) -> Option<Id> {
        self.values.get_index_of(value).map(Id::new)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Id, &V)> {
        let numbered = self.values.iter().enumerate();
        numbered.map(|(index, value)| (Id::new(index), value))
    }
}

impl<Id, V> Default for Interner<Id, V> {
    fn default() -> Self {
        Self { values: IndexSet::default(), id: PhantomData }
    }
}

impl<Id: EntityRef, V> Index<Id> for Interner<Id, V> {
    type Output = V;

    fn index(&self, id: Id) -> &V {
        &self.values[id.index()]
    }
}

//! The BPF map of argument specs, each of which says how to read a probe's arguments, and the
//! allocation of its ids.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use ehbpf_runtime::layout::Spec;
use zerocopy::IntoBytes;

use crate::host::sys::memory::SharedMemory;

/// A handle to the map of specs. Clones share the map.
#[derive(Clone)]
pub struct Specs(Arc<SpecMap>);

struct SpecMap {
    memory: SharedMemory,
    capacity: u32,
    /// The free ids, oldest first. An id is reused as late as possible, since a BPF program may
    /// still be reading its old spec.
    free: Mutex<VecDeque<u32>>,
}

/// A spec in the map. It is freed on drop.
pub struct SpecSlot {
    specs: Specs,
    pub id: u32,
}

impl Specs {
    /// Wraps the memory of `Map::Specs`, which has room for `count` specs. Id 0 is reserved to mean
    /// no spec.
    pub fn new(memory: SharedMemory, count: u32) -> Self {
        let free = Mutex::new((1..count).collect());
        Self(Arc::new(SpecMap { memory, capacity: count.saturating_sub(1), free }))
    }

    pub fn in_use(&self) -> usize {
        self.0.capacity as usize - self.free().len()
    }

    pub(crate) fn insert(&self, spec: &Spec) -> Result<SpecSlot> {
        let id = self.free().pop_front().with_context(|| {
            format!("the probes read their arguments in more than {} ways", self.0.capacity)
        })?;
        self.write(id, spec);
        Ok(SpecSlot { specs: self.clone(), id })
    }

    fn write(&self, id: u32, spec: &Spec) {
        self.0.memory.write(id as usize * size_of::<Spec>(), spec.as_bytes());
    }

    fn free(&self) -> MutexGuard<'_, VecDeque<u32>> {
        self.0.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for SpecSlot {
    fn drop(&mut self) {
        self.specs.write(self.id, &Spec::new(&[]));
        self.specs.free().push_back(self.id);
    }
}

//! The map of argument specs, and who has which of its ids.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use ehbpf_runtime::layout::Spec;
use zerocopy::IntoBytes;

use crate::host::sys::memory::SharedMemory;

/// Clones share the map.
#[derive(Clone)]
pub struct Specs(Arc<Shared>);

struct Shared {
    memory: SharedMemory,
    capacity: u32,
    /// An id waits as long as it can for its next use: a program may still be reading its spec.
    free: Mutex<VecDeque<u32>>,
}

/// A spec in the map. It is freed on drop.
pub struct SpecSlot {
    specs: Specs,
    pub id: u32,
}

impl Specs {
    /// `memory` is that of `Map::Specs`, which has room for `count`. Id 0 means no spec.
    pub fn new(memory: SharedMemory, count: u32) -> Self {
        let free = Mutex::new((1..count).collect());
        Self(Arc::new(Shared { memory, capacity: count.saturating_sub(1), free }))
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

//! The kernel's counts of stacks. BPF uses one half of the array while the other is emptied.

use std::mem::{offset_of, size_of};
use std::sync::atomic::Ordering;

use anyhow::Result;
use ehbpf_runtime::layout::{Control, Count, counts_half_bytes};
use ehbpf_runtime::{Config, Map};

use super::maps::Maps;
use super::scratch::Scratch;
use crate::sys::memory::SharedMemory;

pub struct Counts {
    memory: SharedMemory,
    directory: SharedMemory,
    slots: usize,
}

impl Counts {
    pub fn new(maps: &Maps, config: &Config) -> Result<Self> {
        let directory = maps.memory(Map::Directory, config)?;
        let seed = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0);
        directory.word(offset_of!(Control, seed)).store(seed, Ordering::SeqCst);
        Ok(Self {
            memory: maps.memory(Map::Counts, config)?,
            directory,
            slots: config.sizes.count_slots as usize,
        })
    }

    /// How many stacks fit before new ones begin to find their slots taken.
    pub fn capacity(&self) -> usize {
        self.slots / 2
    }

    /// Each stack's hash and samples so far. BPF goes on counting.
    pub fn peek(&self) -> impl Iterator<Item = (u64, u64)> {
        let read = |memory: &SharedMemory, at| memory.word(at).load(Ordering::Relaxed);
        let start = read(&self.directory, offset_of!(Control, active_counts)) as usize;
        let slots = (start..start + counts_half_bytes(self.slots)).step_by(size_of::<Count>());
        slots.filter_map(move |slot| {
            let hash = read(&self.memory, slot + offset_of!(Count, hash));
            (hash != 0).then(|| (hash, read(&self.memory, slot + offset_of!(Count, samples))))
        })
    }

    /// Takes each stack's hash and count. BPF starts afresh, and sends each stack once more.
    pub fn take(&mut self, scratch: &Scratch) -> Vec<(u64, u64)> {
        let half = counts_half_bytes(self.slots);
        let active = self.directory.word(offset_of!(Control, active_counts));
        let start = active.fetch_xor(half as u64, Ordering::SeqCst) as usize;
        scratch.wait_for_samples();
        let take = |slot: usize, field| self.memory.word(slot + field).swap(0, Ordering::Relaxed);
        (start..start + half)
            .step_by(size_of::<Count>())
            .filter(|slot| {
                self.memory.word(slot + offset_of!(Count, hash)).load(Ordering::Relaxed) != 0
            })
            .map(|slot| {
                (take(slot, offset_of!(Count, hash)), take(slot, offset_of!(Count, samples)))
            })
            .filter(|&(_, samples)| samples != 0)
            .collect()
    }
}

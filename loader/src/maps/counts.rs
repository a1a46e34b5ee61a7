//! The sample count of each stack, as BPF keeps it. BPF counts in one half of the array while user
//! space empties the other.

use std::mem::{offset_of, size_of};
use std::sync::atomic::Ordering;

use anyhow::Result;
use ehbpf_runtime::layout::{Control, MAX_PROBES, StackCount, Sum};
use ehbpf_runtime::{Config, Map};

use super::Maps;
use super::scratch::ScratchCounters;
use crate::host::sys::memory::SharedMemory;

pub struct Counts {
    memory: SharedMemory,
    directory: SharedMemory,
    slots: usize,
    stride: usize,
    half_bytes: usize,
    is_weighted: bool,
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
            stride: config.count_bytes(),
            half_bytes: config.counts_half_bytes(),
            is_weighted: config.is_weighted(),
        })
    }

    /// Returns how many stacks fit before new ones begin to find their slots taken.
    pub fn capacity(&self) -> usize {
        self.slots / 2
    }

    /// Returns each stack's hash and its samples so far, without resetting them.
    pub fn peek(&self) -> impl Iterator<Item = (u64, u64)> {
        let read = |memory: &SharedMemory, at| memory.word(at).load(Ordering::Relaxed);
        let start = read(&self.directory, offset_of!(Control, active_counts)) as usize;
        let slots = (start..start + self.half_bytes).step_by(self.stride);
        slots.filter_map(move |slot| {
            let hash = read(&self.memory, slot + offset_of!(StackCount, hash));
            (hash != 0)
                .then(|| (hash, read(&self.memory, slot + offset_of!(StackCount, sum.samples))))
        })
    }

    /// Returns each stack's hash and count, and resets them. BPF then sends each stack again when
    /// it next sees it.
    pub fn take(&mut self, scratch: &ScratchCounters) -> Vec<(u64, Sum)> {
        let half = self.half_bytes;
        let active = self.directory.word(offset_of!(Control, active_counts));
        let start = active.fetch_xor(half as u64, Ordering::SeqCst) as usize;
        scratch.wait_for_samples();
        let take = |slot: usize, field| self.memory.word(slot + field).swap(0, Ordering::Relaxed);
        (start..start + half)
            .step_by(self.stride)
            .filter(|slot| {
                self.memory.word(slot + offset_of!(StackCount, hash)).load(Ordering::Relaxed) != 0
            })
            .map(|slot| {
                let samples = take(slot, offset_of!(StackCount, sum.samples));
                let weight = if self.is_weighted {
                    take(slot, offset_of!(StackCount, sum.weight))
                } else {
                    0
                };
                (take(slot, offset_of!(StackCount, hash)), Sum { samples, weight })
            })
            .filter(|(_, sum)| sum.samples != 0 || sum.weight != 0)
            .collect()
    }

    /// Returns, for each probe, the hits for which BPF had no room to record a stack.
    pub fn unattributed(&self) -> impl Iterator<Item = Sum> {
        (0..MAX_PROBES).map(|probe| {
            let sum = offset_of!(Control, unattributed) + probe * size_of::<Sum>();
            let load = |field: usize| self.directory.word(sum + field).load(Ordering::SeqCst);
            Sum { samples: load(offset_of!(Sum, samples)), weight: load(offset_of!(Sum, weight)) }
        })
    }
}

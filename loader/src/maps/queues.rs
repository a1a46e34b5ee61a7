//! Reads the queue of new stacks that BPF keeps in each slot of its scratch space.

use std::mem::{offset_of, size_of};
use std::sync::atomic::Ordering;

use anyhow::Result;
use ehbpf_runtime::layout::{QUEUE_ALIGNMENT, SampleHeader, SlotCounters};
use ehbpf_runtime::{Config, Map};

use super::Maps;
use super::ring::Sampled;
use crate::host::sys::memory::SharedMemory;
use crate::process::RuntimeAddress;

pub struct StackQueues {
    memory: SharedMemory,
    slots: usize,
    stride: usize,
    offset: usize,
    capacity: usize,
}

impl StackQueues {
    /// Returns `None` if this kind of recording has no queues.
    pub fn new(maps: &Maps, config: &Config) -> Result<Option<Self>> {
        let Some(capacity) = config.queue_bytes() else { return Ok(None) };
        Ok(Some(Self {
            memory: maps.memory(Map::Scratch, config)?,
            slots: config.slots() as usize,
            stride: config.scratch_bytes() as usize,
            offset: config.queue_offset(),
            capacity,
        }))
    }

    /// Passes each waiting stack to `receive`. Returns how many bytes they had.
    pub fn drain(&self, mut receive: impl FnMut(Sampled)) -> u64 {
        let mut total = 0;
        for slot in (0..self.slots).map(|slot| slot * self.stride) {
            let counter = |field: usize| self.memory.word(slot + SlotCounters::OFFSET + field);
            let read = counter(offset_of!(SlotCounters, queue_read));
            let end = counter(offset_of!(SlotCounters, queue_written)).load(Ordering::Acquire);
            let mut next = read.load(Ordering::Relaxed);
            while next < end {
                let start = slot + self.offset + next as usize % self.capacity;
                let sample: SampleHeader = self.memory.read(start);
                let words = &self.memory.words()[(start + size_of::<SampleHeader>()) / 8..];
                let mut frames = words.iter().map(|it| RuntimeAddress(it.load(Ordering::Relaxed)));
                let user = Vec::from_iter(frames.by_ref().take(sample.user_frames as usize));
                let kernel = Vec::from_iter(frames.take(sample.kernel_frames.into()));
                let bytes = size_of::<SampleHeader>() + 8 * (user.len() + kernel.len());
                total += bytes as u64;
                next += bytes.next_multiple_of(QUEUE_ALIGNMENT) as u64;
                read.store(next, Ordering::Release);
                receive(Sampled::Stack { sample, user, runtime: Default::default(), kernel });
            }
        }
        total
    }
}

//! Gives BPF the rules of JIT code.

use std::mem::{offset_of, size_of};
use std::sync::atomic::Ordering;

use anyhow::Result;
use ehbpf_compiler::jit::{GuardedRule, mix};
use ehbpf_runtime::layout::{JIT_FILTER_BITS, JIT_WAYS, JitEntry, JitFilters};
use ehbpf_runtime::{Config, Map};
use zerocopy::IntoBytes;

use super::Maps;
use crate::host::sys::memory::SharedMemory;

/// The filter of exceptions is built anew after this many have been added, so that it never fills up.
const EXCEPTIONS_PER_REBUILD: usize = JIT_FILTER_BITS / 8;

/// A cache that is never emptied. A stale entry is harmless, since its guard fails.
pub struct JitRules {
    memory: SharedMemory,
    entries: usize,
    set_mask: usize,
    /// How many entries have been replaced. It takes the ways in turn.
    replaced: usize,
    exceptions: usize,
}

impl JitRules {
    pub fn new(maps: &Maps, config: &Config) -> Result<Self> {
        let (entries, set_mask) = (config.jit_entries(), config.jit_set_mask());
        let memory = maps.memory(Map::JitRules, config)?;
        Ok(Self { memory, entries, set_mask, replaced: 0, exceptions: 0 })
    }

    pub fn add(
        &mut self,
        pid: u32,
        GuardedRule { address, rule, guard, overrides_guess }: GuardedRule,
    ) {
        let hash = mix(pid.into(), address) as usize;
        let set = size_of::<JitFilters>() + (hash & self.set_mask);
        let offset = |way: usize| set + way % JIT_WAYS * size_of::<JitEntry>();
        let old: [JitEntry; JIT_WAYS] = std::array::from_fn(|way| self.memory.read(offset(way)));
        let same = old.iter().position(|old| (old.pid, old.address) == (pid, address));
        let overrode =
            same.is_some_and(|way| old[way].rule == rule && old[way].overrides_guess != 0);

        let overrides_guess = u16::from(overrides_guess || overrode);
        let mut entry =
            JitEntry { check: 0, address, pid, lines: guard.lines, overrides_guess, rule };
        let words = entry.as_bytes().as_chunks().0.iter().skip(1);
        entry.check = words.map(|&word| u64::from_ne_bytes(word)).fold(guard.digest, mix);
        if same.is_some_and(|way| old[way].check == entry.check) {
            return;
        }
        let way = same.or_else(|| old.iter().position(|old| old.pid == 0)).unwrap_or_else(|| {
            self.replaced += 1;
            self.replaced
        });
        self.memory.write(offset(way), entry.as_bytes());
        if overrides_guess != 0 {
            self.set_bit(offset_of!(JitFilters, exceptions), hash, true);
            self.exceptions += 1;
            if self.exceptions.is_multiple_of(EXCEPTIONS_PER_REBUILD) {
                self.rebuild_exceptions();
            }
        }
    }

    fn rebuild_exceptions(&self) {
        let mut words = [0u64; JIT_FILTER_BITS / 64];
        let read =
            |index| self.memory.read(size_of::<JitFilters>() + index * size_of::<JitEntry>());
        for entry in (0..self.entries).map(read).filter(|it: &JitEntry| it.overrides_guess != 0) {
            let bit = mix(entry.pid.into(), entry.address) as usize % JIT_FILTER_BITS;
            words[bit / 64] |= 1 << (bit % 64);
        }
        self.memory.write(offset_of!(JitFilters, exceptions), words.as_bytes());
    }

    /// Sets whether BPF may guess that a process's code has frame pointers. Processes can share the
    /// setting, which costs only time, since each guess is checked.
    pub fn set_guessing(&self, pid: u32, may_guess: bool) {
        self.set_bit(offset_of!(JitFilters, guessing), pid as usize, may_guess);
    }

    fn set_bit(&self, bitmap: usize, number: usize, value: bool) {
        let bit = number % JIT_FILTER_BITS;
        let (word, mask) = (self.memory.word(bitmap + bit / 64 * 8), 1 << (bit % 64));
        if (word.load(Ordering::Relaxed) & mask != 0) != value {
            word.fetch_xor(mask, Ordering::Relaxed);
        }
    }
}

//! Gives BPF the rules of JIT code.

use std::mem::size_of;
use std::sync::atomic::Ordering;

use anyhow::Result;
use ehbpf_compiler::jit::{GuardedRule, mix};
use ehbpf_runtime::layout::{GUESSING_BITS, JIT_WAYS, JitEntry};
use ehbpf_runtime::{Config, Map};
use zerocopy::IntoBytes;

use super::Maps;
use crate::host::sys::memory::SharedMemory;

/// A cache that is never emptied. A stale entry is harmless, since its guard fails.
pub struct JitRules {
    memory: SharedMemory,
    set_mask: usize,
    /// How many entries have been replaced. It takes the ways in turn.
    replaced: usize,
}

impl JitRules {
    pub fn new(maps: &Maps, config: &Config) -> Result<Self> {
        let memory = maps.memory(Map::JitRules, config)?;
        Ok(Self { memory, set_mask: config.jit_set_mask(), replaced: 0 })
    }

    pub fn add(&mut self, pid: u32, GuardedRule { address, rule, guard }: GuardedRule) {
        let mut entry = JitEntry { check: 0, address, pid, lines: guard.lines, padding: 0, rule };
        let words = entry.as_bytes().as_chunks().0.iter().skip(1);
        entry.check = words.map(|&word| u64::from_ne_bytes(word)).fold(guard.digest, mix);

        let set = GUESSING_BITS / 8 + (mix(pid.into(), address) as usize & self.set_mask);
        let offset = |way: usize| set + way % JIT_WAYS * size_of::<JitEntry>();
        let old: [JitEntry; JIT_WAYS] = std::array::from_fn(|way| self.memory.read(offset(way)));
        let same = old.iter().position(|old| (old.pid, old.address) == (pid, address));
        if same.is_some_and(|way| old[way].check == entry.check) {
            return;
        }
        let way = same.or_else(|| old.iter().position(|old| old.pid == 0)).unwrap_or_else(|| {
            self.replaced += 1;
            self.replaced
        });
        self.memory.write(offset(way), entry.as_bytes());
    }

    /// Sets whether BPF may guess that a process's code has frame pointers. Processes can share the
    /// setting, which costs only time, since each guess is checked.
    pub fn set_guessing(&self, pid: u32, may_guess: bool) {
        let bit = pid as usize % GUESSING_BITS;
        let (word, mask) = (self.memory.word(bit / 64 * 8), 1 << (bit % 64));
        if (word.load(Ordering::Relaxed) & mask != 0) != may_guess {
            word.fetch_xor(mask, Ordering::Relaxed);
        }
    }
}

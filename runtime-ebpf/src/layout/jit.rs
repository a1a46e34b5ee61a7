//! What BPF and user space share about JIT code.

use std::mem::size_of;

use ehbpf_compiler::jit::{JitRule, OTHER_LINES};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Config;

/// The size of each bitmap in [`JitFilters`].
pub const JIT_FILTER_BITS: usize = 1 << 15;
/// How many consecutive entries are probed for an address.
pub const JIT_WAYS: usize = 2;

/// The start of the `jit_rules` map. Its entries follow.
#[repr(C)]
pub struct JitFilters {
    /// The processes in which BPF may guess that code has a frame pointer, by their pids.
    pub guessing: [u64; JIT_FILTER_BITS / 64],
    /// The addresses at which it must look for an entry first, by the hashes that choose their sets.
    pub exceptions: [u64; JIT_FILTER_BITS / 64],
}

/// The rule for one address of one process.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct JitEntry {
    /// The digest of the rule's guard, with each later word of this entry mixed into it. So an entry
    /// that is half written fails like one whose code has changed.
    pub check: u64,
    /// The pc, less one if it is a return address.
    pub address: u64,
    pub pid: u32,
    pub lines: [i16; OTHER_LINES],
    /// 1 if the address is among the [`JitFilters::exceptions`].
    pub overrides_guess: u16,
    pub rule: JitRule,
}

/// The high bits of a frame that BPF has left by the frame pointer, for want of a rule. User space
/// checks each such step.
pub mod guessed {
    pub const FLAG: u64 = 1 << 63;
    /// The frame pointer's value was at the top of the stack.
    pub const HAS_PUSHED_FP: u64 = 1 << 62;
    /// This field says how many words the frame pointer was above the stack pointer.
    pub const WORDS_SHIFT: u32 = 48;
    pub const WORDS_MASK: u64 = (1 << 14) - 1;
}

impl Config {
    /// Returns the number of entries in the `jit_rules` map, which is a power of two.
    pub fn jit_entries(&self) -> usize {
        match self.triggers.is_empty() {
            true => JIT_WAYS,
            false => self.sizes.processes as usize,
        }
    }

    pub fn jit_rules_bytes(&self) -> usize {
        size_of::<JitFilters>() + self.jit_entries() * size_of::<JitEntry>()
    }

    /// Returns the mask that turns a hash into the offset of a set among the entries.
    pub fn jit_set_mask(&self) -> usize {
        (self.jit_entries() - JIT_WAYS) * size_of::<JitEntry>()
    }
}

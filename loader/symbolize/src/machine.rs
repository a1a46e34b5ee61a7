//! The machines whose code we can read.

use std::ops::Range;

use object::elf::{self, RelocationType};

use crate::elf::Elf;
use crate::plt::Reference;
use crate::{aarch64, x86_64};

/// Reads some code, given its address.
type Decoder<T> = fn(&[u8], u64) -> Vec<T>;

pub(crate) struct Machine {
    pub return_addresses: Decoder<u64>,
    /// In order. Of two that overlap, the later one counts.
    pub stubs: Decoder<(Range<u64>, Reference)>,
    /// The relocations that bind a slot of the GOT to a symbol.
    pub imports: [RelocationType; 2],
    /// The one that binds it to what a resolver returns.
    pub indirect: RelocationType,
}

impl Machine {
    pub fn of(elf: &Elf) -> Option<Self> {
        Some(match elf.machine {
            elf::EM_X86_64 => Self {
                return_addresses: x86_64::calls::return_addresses,
                stubs: x86_64::plt::decode,
                imports: [elf::R_X86_64_JUMP_SLOT, elf::R_X86_64_GLOB_DAT],
                indirect: elf::R_X86_64_IRELATIVE,
            },
            elf::EM_AARCH64 => Self {
                return_addresses: aarch64::calls::return_addresses,
                stubs: aarch64::plt::decode,
                imports: [elf::R_AARCH64_JUMP_SLOT, elf::R_AARCH64_GLOB_DAT],
                indirect: elf::R_AARCH64_IRELATIVE,
            },
            _ => return None,
        })
    }
}

//! Addresses in a running process, and how they relate to those of an ELF file.

use std::fmt;

use ehbpf_elf::ElfAddress;

/// An address in the memory of a process, or of the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RuntimeAddress(pub u64);

impl RuntimeAddress {
    /// Returns the address of the byte before this one. For a return address, that is in the call.
    pub fn previous(self) -> Self {
        Self(self.0.wrapping_sub(1))
    }
}

impl fmt::LowerHex for RuntimeAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A binary's load bias: `runtime address = ELF address + bias`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bias(pub u64);

impl Bias {
    pub fn between(runtime: RuntimeAddress, elf: ElfAddress) -> Self {
        Self(runtime.0.wrapping_sub(elf.0))
    }

    pub fn elf_address(self, runtime: RuntimeAddress) -> ElfAddress {
        ElfAddress(runtime.0.wrapping_sub(self.0))
    }
}

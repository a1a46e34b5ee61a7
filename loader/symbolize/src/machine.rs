//! The architecture-specific functions and constants, chosen by a file's machine.

use std::ops::Range;

use ehbpf_elf::abi::{self, RelocationType};

use crate::code::Step;
use crate::elf_file::ElfFile;
use crate::plt::StubOperand;
use crate::{aarch64, x86_64};

/// A function that decodes machine code, given the code and its address.
type CodeScanner<T> = fn(&[u8], u64) -> Vec<T>;

pub(crate) struct MachineSupport {
    /// Finds the address after each call instruction.
    pub return_addresses: CodeScanner<u64>,
    /// Finds the PLT stubs, in order of address. Where two overlap, the later one counts.
    pub stubs: CodeScanner<(Range<u64>, StubOperand)>,
    /// Decodes every instruction, in order of address.
    pub steps: CodeScanner<Step>,
    /// The alignment that compilers usually give a function.
    pub function_alignment: u64,
    /// The byte that lld and mold put between functions, if they leave room between them.
    pub filler: Option<u8>,
    /// The relocations that bind a slot of the GOT to a symbol.
    pub imports: [RelocationType; 2],
    /// The relocation that binds a slot of the GOT to what an IFUNC resolver returns.
    pub indirect: RelocationType,
}

impl MachineSupport {
    /// Returns `None` for a machine whose code we can't decode.
    pub fn of(elf: &ElfFile) -> Option<Self> {
        Some(match elf.header().machine {
            abi::EM_X86_64 => Self {
                return_addresses: x86_64::calls::return_addresses,
                stubs: x86_64::plt::decode,
                steps: x86_64::steps::decode,
                function_alignment: x86_64::steps::FUNCTION_ALIGNMENT,
                filler: Some(x86_64::steps::FILLER),
                imports: [abi::R_X86_64_JUMP_SLOT, abi::R_X86_64_GLOB_DAT],
                indirect: abi::R_X86_64_IRELATIVE,
            },
            abi::EM_AARCH64 => Self {
                return_addresses: aarch64::calls::return_addresses,
                stubs: aarch64::plt::decode,
                steps: aarch64::steps::decode,
                function_alignment: aarch64::steps::FUNCTION_ALIGNMENT,
                filler: None,
                imports: [abi::R_AARCH64_JUMP_SLOT, abi::R_AARCH64_GLOB_DAT],
                indirect: abi::R_AARCH64_IRELATIVE,
            },
            _ => return None,
        })
    }
}

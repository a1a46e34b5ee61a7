//! A frame of a stack, by the kind of code that it is in.

use ehbpf_elf::ElfAddress;

use super::RuntimeAddress;
use crate::binary::Lease;

/// Each address is the one to look up: for a caller, it is inside the call instruction.
#[derive(Clone, Copy)]
pub enum StackFrame<'a> {
    /// Code of an ELF file or of the vDSO.
    Native {
        binary: &'a Lease,
        address: ElfAddress,
    },
    /// Code that the process has generated.
    Jit(RuntimeAddress),
    /// A frame of an interpreter, which has no address.
    Interpreted(&'a ehbpf_cpython::PythonFrame),
    Kernel(RuntimeAddress),
    /// An address in no known mapping.
    Unknown(RuntimeAddress),
}

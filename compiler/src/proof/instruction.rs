//! What the proof needs to know of an instruction, on any architecture.

use std::ops::Range;

use super::{aarch64, x86_64};
use crate::arch::Arch;
use crate::synth::analysis::instruction_set::{Flow, Instruction};

/// No call instruction is longer than this, without its prefixes.
pub const MAX_CALL_BYTES: u64 = 8;

/// The instruction that ends at a return address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CallSite {
    /// No call ends there.
    None,
    /// The call is indirect, or its bytes couldn't be read.
    ToAnywhere,
    /// The call is direct. `function` is the FDE's code around `target`, or is empty.
    To { target: u64, function: Range<u64> },
}

/// How control leaves an instruction.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub next: u64,
    /// Any transfer that could go anywhere counts as [`Flow::IndirectJump`], even a `ret`.
    pub flow: Flow,
    pub target: Option<u64>,
    pub is_nop: bool,
}

impl Transfer {
    pub fn of(instruction: &impl Instruction, may_go_anywhere: bool) -> Self {
        Self {
            next: instruction.next_ip(),
            flow: if may_go_anywhere { Flow::IndirectJump } else { instruction.flow() },
            target: instruction.target(),
            is_nop: instruction.is_nop(),
        }
    }
}

/// Decodes the call at the end of `bytes`, which is the address `end`. The function of a direct call
/// is left empty.
pub fn call_before(arch: Arch, bytes: &[u8], end: u64) -> CallSite {
    match arch {
        Arch::X86_64 => x86_64::call_before(bytes, end),
        Arch::Aarch64 => aarch64::call_before(bytes, end),
    }
}

/// Decodes `bytes`, which start at `address`. An instruction that is cut off at the end is left out.
pub fn transfers(
    arch: Arch,
    bytes: &[u8],
    address: u64,
) -> Box<dyn Iterator<Item = Transfer> + '_> {
    match arch {
        Arch::X86_64 => Box::new(x86_64::transfers(bytes, address)),
        Arch::Aarch64 => Box::new(aarch64::transfers(bytes, address)),
    }
}

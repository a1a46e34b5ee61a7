//! What probes need to know of a file's instruction set.

use anyhow::{Result, bail};
use ehbpf_runtime::layout::Argument;

use super::arguments::{Linkage, parse};
use super::{Kind, aarch64, x86_64};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    X86_64,
    Aarch64,
}

/// An address that code computes, loads from or branches to.
pub enum Reference {
    Address(u64),
    Load(u64),
    Branch(u64),
}

/// Where a function's integer arguments and result are, as a USDT note would say it.
pub struct Convention {
    pub arguments: &'static str,
    pub go_arguments: &'static str,
    pub result: &'static str,
}

impl Machine {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    pub fn of(machine: Option<object::elf::Machine>) -> Result<Self> {
        match machine {
            Some(object::elf::EM_X86_64) => Ok(Self::X86_64),
            Some(object::elf::EM_AARCH64) => Ok(Self::Aarch64),
            _ => bail!("it is not a 64-bit file for x86-64 or aarch64"),
        }
    }

    /// The argument's size and sign are left for the caller.
    pub(super) fn operand(self, text: &str, linkage: &Linkage<'_>) -> Result<Argument> {
        match self {
            Self::X86_64 => x86_64::operand(text, linkage),
            Self::Aarch64 => aarch64::operand(text, linkage),
        }
    }

    pub(super) fn function_arguments(self, kind: Kind, is_go: bool) -> Result<Vec<Argument>> {
        let convention = match self {
            Self::X86_64 => x86_64::CONVENTION,
            Self::Aarch64 => aarch64::CONVENTION,
        };
        let text = match kind {
            Kind::Return => convention.result,
            _ if is_go => convention.go_arguments,
            _ => convention.arguments,
        };
        let mut arguments = parse(text, self, &Linkage::NONE)?;
        for argument in &mut arguments {
            if kind.is_in_kernel() && argument.place == Argument::USER_MEMORY {
                argument.place = Argument::KERNEL_MEMORY;
            }
        }
        Ok(arguments)
    }

    /// `code` is a function at `start`, here and below.
    pub(super) fn references(self, code: &[u8], start: u64) -> Vec<Reference> {
        match self {
            Self::X86_64 => x86_64::references(code, start),
            Self::Aarch64 => aarch64::references(code, start),
        }
    }

    pub(super) fn starts_instruction(self, code: &[u8], start: u64, address: u64) -> bool {
        match self {
            Self::X86_64 => x86_64::starts_instruction(code, start, address),
            Self::Aarch64 => address.is_multiple_of(aarch64::INSTRUCTION_BYTES),
        }
    }

    /// Where to put the probe that stands for one at `start`. `None` if nowhere is safe.
    pub(super) fn probe_address(self, code: &[u8], start: u64) -> Option<u64> {
        match self {
            Self::X86_64 => x86_64::probe_address(code, start),
            Self::Aarch64 => Some(start),
        }
    }
}

//! What a probe is attached with: its cookie, and where its arguments are.

use ehbpf_compiler::ir::Int;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most probes that one recording tells apart.
pub const MAX_PROBES: usize = 256;
/// The most arguments of a probe.
pub const MAX_ARGUMENTS: usize = 12;

/// Where a probe's arguments are. Its id is in the high half of the attach cookie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Spec {
    pub count: u64,
    pub arguments: [Argument; MAX_ARGUMENTS],
}

impl Spec {
    /// Of as many of these as fit.
    pub fn new(all: &[Argument]) -> Self {
        let arguments = std::array::from_fn(|number| all.get(number).copied().unwrap_or_default());
        Self { count: all.len().min(MAX_ARGUMENTS) as u64, arguments }
    }
}

/// `base + (index << shift) + displacement`, or what memory holds there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Argument {
    pub displacement: u64,
    pub base: Operand,
    pub index: Operand,
    /// Zero if the sum is the value, or else one of the constants.
    pub place: u32,
    /// Zero if there is no such argument.
    pub bytes: u8,
    pub is_signed: u8,
    pub shift: u8,
    pub padding: u8,
}

impl Argument {
    pub const USER_MEMORY: u32 = 1;
    pub const KERNEL_MEMORY: u32 = 2;
}

/// A part of a program's context: a saved register, or a tracepoint's field. With no bytes, it is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Operand {
    pub offset: u16,
    pub bytes: u8,
    pub is_signed: u8,
}

impl Operand {
    pub fn new(offset: u16, bytes: u8) -> Self {
        Self { offset, bytes, is_signed: 0 }
    }
}

/// The low half of the cookie that one of our own probes is attached with.
#[derive(Clone, Copy)]
pub struct Cookie {
    /// Below [`MAX_PROBES`].
    pub probe: u8,
    pub role: Role,
}

impl Cookie {
    pub fn bits(self) -> u32 {
        u32::from(self.probe) | (self.role as u32) << 8
    }

    pub(crate) fn probe(bits: Int<'_>) -> Int<'_> {
        bits & 0xff
    }

    pub(crate) fn role(bits: Int<'_>) -> Int<'_> {
        bits >> 8 & 0xff
    }
}

/// What a probe is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Role {
    Other,
    /// A return to user code, whose one argument is the result.
    Return,
}

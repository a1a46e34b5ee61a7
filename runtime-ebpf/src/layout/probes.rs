//! The layouts of a probe's attach cookie, and of the spec that locates its arguments.

use ehbpf_ir::Int;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most probes in one recording.
pub const MAX_PROBES: usize = 256;
/// The most arguments of a probe.
pub const MAX_ARGUMENTS: usize = 12;

/// Describes where a probe's arguments are. A spec's id is the high half of the attach cookie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Spec {
    pub count: u64,
    pub arguments: [Argument; MAX_ARGUMENTS],
    /// The values of the first argument that are too ambiguous to use as a weight.
    pub ambiguous: AmbiguousRange,
}

/// A range of values that could be negative numbers of a narrower type, and so are not used as
/// weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AmbiguousRange {
    pub start: u32,
    pub length: u32,
}

/// Counters for the events of a trace that its stacks don't show.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ProbeCounts {
    /// The number of calls to functions that have a uretprobe.
    pub calls: u64,
    /// How many of those were seen to return.
    pub returns: u64,
    pub negative_weights: u64,
    /// The number of hits whose weight was in the spec's [`AmbiguousRange`].
    pub doubtful_weights: u64,
    pub unread_weights: u64,
}

impl Spec {
    /// Creates a spec with the first [`MAX_ARGUMENTS`] of these arguments.
    pub fn new(all: &[Argument]) -> Self {
        let arguments = std::array::from_fn(|number| all.get(number).copied().unwrap_or_default());
        Self {
            count: all.len().min(MAX_ARGUMENTS) as u64,
            arguments,
            ambiguous: AmbiguousRange::default(),
        }
    }
}

/// An argument whose value is `base + (index << shift) + displacement`, or is in memory at that
/// address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Argument {
    pub displacement: u64,
    pub base: ContextField,
    pub index: ContextField,
    /// Zero if the sum is the value, or else the constant that says which memory it points to.
    pub place: u32,
    /// The argument's size, or 0 if there is no such argument.
    pub bytes: u8,
    pub is_signed: u8,
    pub shift: u8,
    pub padding: u8,
}

impl Argument {
    pub const USER_MEMORY: u32 = 1;
    pub const KERNEL_MEMORY: u32 = 2;
}

/// A field of a program's context: a saved register, or a tracepoint's field. It reads as 0 if
/// `bytes` is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ContextField {
    pub offset: u16,
    pub bytes: u8,
    pub is_signed: u8,
}

impl ContextField {
    pub fn new(offset: u16, bytes: u8) -> Self {
        Self { offset, bytes, is_signed: 0 }
    }
}

/// The low half of the cookie that one of our own probes is attached with.
#[derive(Clone, Copy)]
pub struct Cookie {
    /// The probe's index, which is below [`MAX_PROBES`].
    pub probe: u8,
    pub step: CallStep,
}

impl Cookie {
    pub fn bits(self) -> u32 {
        u32::from(self.probe) | u32::from(self.step.0) << 8
    }

    pub(crate) fn probe(bits: Int<'_>) -> Int<'_> {
        bits & 0xff
    }

    pub(crate) fn step(bits: Int<'_>) -> Int<'_> {
        bits >> 8 & 0xff
    }
}

/// Flags that say what a call does at one of the instructions that make up a uretprobe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallStep(u8);

impl CallStep {
    /// The instruction is not part of a uretprobe.
    pub const NONE: Self = Self(0);
    /// The instruction enters a probed function.
    pub const BEGINS: Self = Self(1);
    /// The instruction enters a function that a tail call may have led to.
    pub const CONTINUES: Self = Self(2);
    pub const RETURNS: Self = Self(4);
    /// The instruction may make a tail call.
    pub const JUMPS: Self = Self(8);
    /// The instruction may jump to the start of its own function, which doesn't count as a new
    /// call.
    pub const LOOPS: Self = Self(16);
    /// The instruction follows a conditional jump that was not taken.
    pub const STAYS: Self = Self(32);
    /// The instruction runs on a goroutine's stack.
    pub const IN_GO: Self = Self(64);

    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub(crate) fn bits(self) -> u8 {
        self.0
    }
}

impl std::ops::BitOr for CallStep {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

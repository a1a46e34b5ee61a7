//! What differs between architectures.

pub mod aarch64;
pub mod x86_64;

use std::fmt;

use crate::rule::Register;

/// An architecture that binaries are built for. Any host can compile and walk binaries of either.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Arch {
    /// 64-bit x86.
    X86_64,
    /// 64-bit Arm, little-endian.
    Aarch64,
}

struct Description {
    name: &'static str,
    /// The registers' names, indexed by DWARF number, up to the pc.
    register_names: &'static [&'static str],
    /// The other registers that a rule may read. The thread pointer is the first.
    special: &'static [(Register, &'static str)],
    sp: Register,
    fp: Register,
    link: Option<Register>,
    /// The callee-saved registers, starting with the frame pointer.
    callee_saved: &'static [Register],
    instruction_shift: u32,
    /// The bits of a pointer that the processor ignores.
    tag_mask: u64,
    /// The bits of a return address that are assumed to hold its pointer authentication code,
    /// unless the kernel says otherwise.
    pointer_auth_mask: u64,
    frame_edges: &'static [FrameEdge],
}

impl Arch {
    /// Every architecture. A stored table records its architecture as an index into this list.
    pub const ALL: &[Self] = &[Self::X86_64, Self::Aarch64];
    /// The architecture that this crate was built for, or x86-64 on an unsupported host.
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    #[inline]
    const fn description(self) -> &'static Description {
        match self {
            Self::X86_64 => &x86_64::DESCRIPTION,
            Self::Aarch64 => &aarch64::DESCRIPTION,
        }
    }

    /// The program counter. The general registers have the numbers below it.
    #[inline]
    pub const fn pc(self) -> Register {
        Register(self.description().register_names.len() as u8 - 1)
    }

    /// The stack pointer.
    #[inline]
    pub const fn sp(self) -> Register {
        self.description().sp
    }

    /// The frame pointer.
    #[inline]
    pub const fn fp(self) -> Register {
        self.description().fp
    }

    /// The link register, or `None` if a call pushes its return address.
    #[inline]
    pub const fn link(self) -> Option<Register> {
        self.description().link
    }

    /// The thread pointer.
    #[inline]
    pub const fn thread_pointer(self) -> Register {
        self.description().special[0].0
    }

    /// The registers that a call preserves, apart from the stack pointer. The frame pointer is
    /// first.
    #[doc(hidden)]
    #[inline]
    pub const fn callee_saved(self) -> &'static [Register] {
        self.description().callee_saved
    }

    /// The base-2 logarithm of the alignment of instructions.
    #[doc(hidden)]
    #[inline]
    pub const fn instruction_shift(self) -> u32 {
        self.description().instruction_shift
    }

    /// Rounds an address up to the alignment of instructions, saturating at the top of memory.
    #[inline]
    pub(crate) fn align(self, address: u64) -> u64 {
        let low = (1 << self.instruction_shift()) - 1;
        address.saturating_add(low) & !low
    }

    /// The bits of a pointer that the processor ignores, and in which a program may keep a tag.
    #[doc(hidden)]
    #[inline]
    pub const fn tag_mask(self) -> u64 {
        self.description().tag_mask
    }

    /// The bits of a return address that hold its pointer authentication code on most kernels.
    #[doc(hidden)]
    pub const fn usual_pointer_auth_mask(self) -> u64 {
        self.description().pointer_auth_mask
    }

    #[doc(hidden)]
    pub const fn frame_edges(self) -> &'static [FrameEdge] {
        self.description().frame_edges
    }

    pub(crate) const fn special_registers(self) -> &'static [(Register, &'static str)] {
        self.description().special
    }

    pub(crate) fn register_name(self, register: Register) -> Option<&'static str> {
        let special = || self.special_registers().iter().find(|special| special.0 == register);
        let general = self.description().register_names.get(usize::from(register.0));
        general.copied().or_else(|| Some(special()?.1))
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.description().name)
    }
}

/// A frame pointer further than this above the stack pointer is rejected as implausible.
#[doc(hidden)]
pub const MAX_FRAME_POINTER_DISTANCE: u64 = 1 << 20;
/// The smallest stack that a walk expects. A caller that is less far below its callee is not on
/// another stack, but among the dead frames of the same one.
#[doc(hidden)]
pub const MIN_STACK_BYTES: u64 = 2048;

/// A pattern of prologue or epilogue code, at which the frame pointer register holds the caller's
/// value.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct FrameEdge {
    /// The pattern matches if the eight bytes at the pc, masked with `mask`, equal `bytes`.
    pub bytes: u64,
    pub mask: u64,
    /// At this code, the CFA is this far above the stack pointer. On an architecture with a link
    /// register, that holds the return address, and the CFA may be higher.
    pub cfa_offset: u64,
}

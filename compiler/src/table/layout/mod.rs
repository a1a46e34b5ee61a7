//! The bytes of a table, as BPF and the user-space walker read them.
//!
//! A table is one little-endian blob, aligned to 8 bytes and a multiple of 8 long. Every offset in
//! it counts bytes from its start.
//!
//! ```text
//! Header, Span[spans], rules, records and bytecode,
//! then for each span u32 groups[] and u16 blocks[], then Slot[slot_count]
//! ```
//!
//! To find the rule for the ELF address `span.start + y`, where `y < span.len`:
//!
//! ```text
//! x     = y >> arch.instruction_shift()
//! base  = groups[x >> GROUP_SHIFT]
//! low   = blocks[x >> BLOCK_SHIFT]
//! first = base + ((low - base) & 0xffff)
//! count = (blocks[(x >> BLOCK_SHIFT) + 1] - low) & 0xffff       at most MAX_BLOCK_SLOTS
//! i     = the last of slots[first..first + count] with offset <= (x & 0xff), or else first - 1
//! code  = slots[i].code
//! n     = code                                                  if code < SHORT_ESCAPE
//!         (code - SHORT_ESCAPE) << 8 | slots[i - 1].code        if code < LONG_ESCAPE
//!         slots[i - 3].code << 16 | slots[i - 2].code << 8 | slots[i - 1].code
//! rule  = rules[n]
//! ```
//!
//! A [packed](is_packed) table has two more devices:
//!
//! ```text
//! n     = 0, if n is PADDED, i >= first, and slots[i].offset and x agree but for PADDING_MASK
//! entry = the u32 at rules + 4 * n
//! rule  = the word at rules - 8 * (1 + ENTRY_BASE), with the ENTRY_FIELDS; but see ENTRY_IS_WHOLE
//! ```

pub mod aarch64;
mod bytecode;
mod cells;
pub mod x86_64;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub use bytecode::{BytecodeOp, opcode};
pub use cells::CELLS;

use crate::arch::Arch;
use crate::rule::{Frame, Register};

/// Increment this when the layout changes.
pub const VERSION: u16 = 1;
/// The verifier allows no larger offset into an array.
pub const MAX_TABLE_BYTES: u64 = 1 << 29;

/// A block covers 256 possible instruction addresses.
pub const BLOCK_SHIFT: u32 = 8;
/// A group is 64 blocks, so that its blocks start fewer than 65,536 slots apart.
pub const GROUP_SHIFT: u32 = 14;
/// Codes from this one up take the low byte of the rule's number from the previous slot.
pub const SHORT_ESCAPE: u8 = 240;
/// This code takes the rule's number from the three slots before.
pub const LONG_ESCAPE: u8 = 255;
/// The most slots in a block: a row of four slots at each of its addresses.
pub const MAX_BLOCK_SLOTS: usize = 4 << BLOCK_SHIFT;
/// A rule's number has 24 bits.
pub const MAX_RULES: usize = 1 << 24;

/// Returns whether this architecture's tables are packed.
///
/// aarch64 has ten registers to save, and saves them a pair at a time, which produces several times
/// as many distinct rules. So rules that differ only in their saved registers and frame size share
/// a base word, and the padding before a function shares a slot with its first row.
#[inline]
pub const fn is_packed(arch: Arch) -> bool {
    matches!(arch, Arch::Aarch64)
}

/// The rule number for a function's entry, when the row's slot starts in the padding before the
/// function.
pub const PADDED: u32 = 1;
/// That padding ends at the next multiple of four instructions.
pub const PADDING_MASK: u8 = 3;
/// The fields that a packed entry adds to its base word, each as its bits in the entry and in the
/// word. They are the set of saved registers, and the frame size, which is a multiple of 16 bytes.
pub const ENTRY_FIELDS: [(Bits, Bits); 2] = [
    (Bits { shift: 0, ..aarch64::SAVED }, aarch64::SAVED),
    (Bits { shift: 10, mask: 0x3ff }, Bits { shift: OPERAND_SHIFT + 4, mask: 0x3ff }),
];
pub const ENTRY_BASE: Bits = Bits { shift: 20, mask: 0x7ff };
/// If this bit is set, the rest of the entry is the index of a base that is the complete rule word.
pub const ENTRY_IS_WHOLE: u64 = 1 << 31;

/// A field of a word.
#[derive(Clone, Copy, Debug)]
pub struct Bits {
    pub shift: u32,
    pub mask: u64,
}

impl Bits {
    #[inline]
    pub(super) fn of(self, word: u64) -> u64 {
        word >> self.shift & self.mask
    }

    fn holding(self, value: u64) -> Option<u64> {
        (value <= self.mask).then(|| value << self.shift)
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct TableHeader {
    pub version: u16,
    /// An index in [`Arch::ALL`].
    pub arch: u16,
    /// How many spans follow, sorted by address.
    pub spans: u32,
    pub rules: u32,
    pub rule_count: u32,
    pub slots: u32,
    pub slot_count: u32,
}

/// The index of one range of code. A table has a single span, unless executable segments lie far
/// apart. An address outside every span has no CFI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct CodeSpan {
    /// The ELF address of its first block.
    pub start: u64,
    /// The span's length in bytes, which is a whole number of blocks.
    pub len: u64,
    /// The offset of an array with the number of each group's first slot, as a `u32`.
    pub groups: u32,
    /// The offset of an array with the low 16 bits of the number of each block's first slot, plus
    /// one entry for the end.
    pub blocks: u32,
}

/// The start of a row, or a part of an escape. The slots of one row have the same offset.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RowSlot {
    /// Where the row starts in its block.
    pub offset: u8,
    pub code: u8,
}

/// The kind of rule in a [`RuleWord`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum RuleKind {
    NoCfi,
    /// `cfa = sp + operand; sp = cfa`, which must be above the old sp, or may equal it if the
    /// return address is in the link register.
    Sp,
    /// Like `Sp`, with `cfa = fp + operand`.
    Fp,
    /// There is no caller. The rest of the word may be as for [`RuleKind::Sp`], but a walk ignores
    /// it.
    Outermost,
    Unsupported,
    /// The checked frame-pointer step.
    FramePointer,
    /// The operand is the offset of a [`Record`].
    Extended,
    /// The code hasn't been analysed yet, so user space must walk the stack.
    Pending,
}

/// A rule: its kind in bits 0 to 3, where registers are saved in bits 4 to 31, and an operand.
///
/// [`x86_64`] and [`aarch64`] describe the middle part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct RuleWord(pub u64);

pub const KIND_MASK: u64 = 0xf;
pub const OPERAND_SHIFT: u32 = 32;

/// In a [`RuleKind::Outermost`] word, this bit means that the CFI had a return address but the code
/// showed that there is no caller.
pub const OVERRULED: u64 = 1 << 63;

impl RuleWord {
    pub const NO_CFI: Self = Self::new(RuleKind::NoCfi, 0);

    pub const fn new(kind: RuleKind, operand: u32) -> Self {
        Self(kind as u64 | (operand as u64) << OPERAND_SHIFT)
    }

    #[inline]
    pub fn kind(self) -> RuleKind {
        use RuleKind::*;
        let mut kinds = [NoCfi, Sp, Fp, Outermost, FramePointer, Extended, Pending].into_iter();
        kinds.find(|&kind| kind as u64 == self.0 & KIND_MASK).unwrap_or(Unsupported)
    }

    #[inline]
    pub fn operand(self) -> u64 {
        self.0 >> OPERAND_SHIFT
    }

    /// Returns how far below the CFA a simple rule saves the return address, or `None` if it is in
    /// the link register.
    #[inline]
    pub fn return_depth(self, arch: Arch) -> Option<u64> {
        match arch {
            Arch::X86_64 => Some(8),
            Arch::Aarch64 => aarch64::return_depth(self),
        }
    }

    /// Returns how far below the CFA the caller's frame pointer is saved, or `None` if it is
    /// unchanged.
    #[inline]
    pub fn fp_depth(self, arch: Arch) -> Option<u64> {
        match arch {
            Arch::X86_64 => x86_64::fp_depth(self),
            Arch::Aarch64 => aarch64::fp_depth(self),
        }
    }

    /// Returns whether this is the frame pointer's rule: `cfa = fp + 16`, with the caller's fp at `fp`
    /// and the return address above it.
    pub fn is_frame_record(self, arch: Arch) -> bool {
        (self.kind(), self.operand()) == (RuleKind::Fp, 16)
            && (self.return_depth(arch), self.fp_depth(arch)) == (Some(8), Some(16))
    }

    /// Returns where a simple rule saves each of the other callee-saved registers.
    #[inline]
    pub fn saved(self, arch: Arch) -> impl Iterator<Item = (Register, SavedLocation)> {
        let place = move |index| match arch {
            Arch::X86_64 => x86_64::saved(self, index),
            Arch::Aarch64 => aarch64::saved(self, index),
        };
        let registers = arch.callee_saved()[1..].iter().enumerate();
        registers.map(move |(index, &register)| (register, place(index)))
    }

    /// Encodes where `frame` saves its return address and registers. Returns `None` if that doesn't
    /// fit in a word.
    pub(super) fn with_places(self, arch: Arch, frame: &Frame) -> Option<Self> {
        match arch {
            Arch::X86_64 => x86_64::pack(self, frame),
            Arch::Aarch64 => aarch64::pack(self, frame),
        }
    }
}

/// Where a simple rule finds one of the caller's registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SavedLocation {
    Unchanged,
    Lost,
    /// This many bytes below the CFA.
    Below(u64),
}

/// The header of an extended rule. Its steps follow it.
///
/// Steps read this frame's cells and write the caller's. A step whose target is the CFA's cell
/// writes this frame's CFA and the caller's sp. Those steps come first, followed by the pc's. If a
/// step for the CFA, sp or pc fails, the walk ends. If any other fails, its register is lost.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Record {
    /// The number of steps, which is at most [`max_record_steps`].
    pub steps: u32,
    pub flags: u32,
}

/// Returns the most steps in a record: two for the CFA, and one for each register but the thread
/// pointer.
pub const fn max_record_steps(arch: Arch) -> usize {
    2 + arch.cfa_cell() as usize - 1
}

/// This is a signal frame. The caller's pc is exact, and so is this frame's, which is a
/// trampoline's first instruction.
pub const SIGNAL: u32 = 1;
/// The caller's sp may be anywhere. Always set with [`SIGNAL`].
pub const MAY_SWITCH_STACK: u32 = 2;
/// The caller's sp may equal this frame's: the return address isn't on the stack.
pub const MAY_KEEP_SP: u32 = 4;
/// The return address is in the register that the CIE names as its column. A walk ignores this
/// flag.
pub const OWN_COLUMN: u32 = 8;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RuleStep {
    /// One of the constants in [`step`].
    pub kind: u8,
    /// The cell to write, which is a register's or the CFA's.
    pub target: u8,
    /// The cell to read. The step fails if its value isn't known. [`step::RUN`] uses the load
    /// bias's cell, which is always known.
    pub base: u8,
    pub detail: u8,
    pub operand: i32,
}

/// The kinds of [`RuleStep`].
pub mod step {
    /// `target = base + operand`
    pub const ADD: u8 = 0;
    /// `target = *(base + operand)`
    pub const LOAD: u8 = 1;
    /// `target = base + ((pc & PLT_MASK) >= detail ? operand : 0)`
    pub const PLT: u8 = 2;
    /// Always fails, with a lost register.
    pub const LOSE: u8 = 3;
    /// `target` is the value of the `detail` instructions at the offset `operand`.
    pub const RUN: u8 = 4;
}

/// A PLT entry is 16 bytes.
pub const PLT_MASK: u64 = 15;

//! The encoding of BPF instructions (RFC 9669), little-endian and up to instruction set v3.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{BinaryOp, Compare, Width};

/// `struct bpf_insn`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Insn {
    pub code: u8,
    /// The destination register in the low four bits, and the source in the high four.
    pub registers: u8,
    pub offset: i16,
    pub imm: i32,
}

pub const FRAME_POINTER: u8 = 10;

pub const CLASS: u8 = 0x07;
pub const LDX: u8 = 0x01;
pub const ST: u8 = 0x02;
pub const STX: u8 = 0x03;
pub const ALU32: u8 = 0x04;
pub const JMP: u8 = 0x05;
pub const ALU64: u8 = 0x07;

/// The second operand is the source register, not the immediate.
pub const BY_REGISTER: u8 = 0x08;
pub const MEM: u8 = 0x60;
pub const ATOMIC: u8 = 0xc0;

pub const MOV: u8 = 0xb0;
pub const NEGATE: u8 = ALU64 | 0x80;
pub const JUMP: u8 = JMP;
pub const CALL: u8 = JMP | 0x80;
pub const EXIT: u8 = JMP | 0x90;
/// A 64-bit immediate load. It takes two instruction slots, and the second holds the high half.
pub const LOAD_WIDE: u8 = 0x18;

// The values of an atomic instruction's immediate.
pub const ATOMIC_ADD: i32 = 0x00;
pub const ATOMIC_OR: i32 = 0x40;
pub const ATOMIC_AND: i32 = 0x50;
pub const FETCH_ADD: i32 = 0x01;
pub const EXCHANGE: i32 = 0xe1;
pub const COMPARE_EXCHANGE: i32 = 0xf1;

// The values of the source field of a call or a wide load.
pub const PSEUDO_CALL: u8 = 1;
pub const PSEUDO_MAP_FD: u8 = 1;
pub const PSEUDO_MAP_VALUE: u8 = 2;
pub const PSEUDO_FUNC: u8 = 4;

pub const fn size_bits(width: Width) -> u8 {
    match width {
        Width::U32 => 0x00,
        Width::U16 => 0x08,
        Width::U8 => 0x10,
        Width::U64 => 0x18,
    }
}

impl Insn {
    pub const fn new(code: u8, dst: u8, src: u8, offset: i16, imm: i32) -> Self {
        Self { code, registers: dst | src << 4, offset, imm }
    }

    pub const fn dst(self) -> u8 {
        self.registers & 0xf
    }

    pub const fn src(self) -> u8 {
        self.registers >> 4
    }

    /// Classifies the instruction. Returns `None` if the back end never emits such an instruction.
    pub fn kind(self) -> Option<InsnKind> {
        let operation = self.code & 0xf0;
        let width = Width::ALL.into_iter().find(|&width| size_bits(width) == self.code & 0x18)?;
        Some(match (self.code, self.code & CLASS, self.code & 0xe0) {
            (LOAD_WIDE, ..) => InsnKind::LoadWide,
            (NEGATE, ..) => InsnKind::Negate,
            (JUMP, ..) => InsnKind::Jump,
            (CALL, ..) => InsnKind::Call,
            (EXIT, ..) => InsnKind::Exit,
            // A nonzero offset here selects an instruction from set v4.
            (_, ALU32 | ALU64, _) if self.offset != 0 => return None,
            (_, ALU64, _) if operation == MOV => InsnKind::Move,
            (_, ALU32, _) if operation == MOV => InsnKind::Move32,
            (_, ALU64, _) => {
                InsnKind::Binary(BinaryOp::ALL.into_iter().find(|&op| op as u8 == operation)?)
            }
            (_, JMP, _) => {
                InsnKind::Branch(Compare::ALL.into_iter().find(|&op| op as u8 == operation)?)
            }
            (_, LDX, MEM) => InsnKind::Load(width),
            (_, ST, MEM) => InsnKind::StoreImmediate(width),
            (_, STX, MEM) => InsnKind::Store(width),
            (_, STX, ATOMIC) => InsnKind::Atomic(width),
            _ => return None,
        })
    }

    pub const fn by_register(self) -> bool {
        self.code & BY_REGISTER != 0
    }

    /// Returns the constant of a wide load whose second slot is `high`.
    pub const fn wide_imm(self, high: Self) -> u64 {
        self.imm as u32 as u64 | (high.imm as u64) << 32
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InsnKind {
    Move,
    Move32,
    LoadWide,
    Binary(BinaryOp),
    Negate,
    Load(Width),
    Store(Width),
    StoreImmediate(Width),
    Atomic(Width),
    Jump,
    Branch(Compare),
    Call,
    Exit,
}

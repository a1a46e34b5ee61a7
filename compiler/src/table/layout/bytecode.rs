//! The bytecode of a step that is a general expression.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::arch::Arch;
use crate::expression::{BinaryOp, Op};

/// One instruction of bytecode. [`Op`] says what each does, and `expression` has the limits.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct BytecodeOp {
    /// One of the constants in [`opcode`].
    pub opcode: u64,
    pub operand: u64,
}

/// The opcodes of [`BytecodeOp`]. Each one's comment describes its operand.
pub mod opcode {
    /// The operand is the value to push.
    pub const CONST: u64 = 0;
    /// The operand is the cell to push.
    pub const CELL: u64 = 1;
    /// The operand is the size. Eight bytes are always read, and the rest masked off.
    pub const LOAD: u64 = 2;
    /// The operand is the depth below the top of the stack.
    pub const PICK: u64 = 3;
    pub const DROP: u64 = 4;
    pub const SWAP: u64 = 5;
    pub const ROTATE: u64 = 6;
    /// The operand is a `BinaryOp`.
    pub const BINARY: u64 = 7;
    /// The operand is the index of the target instruction.
    pub const BRANCH: u64 = 8;
    pub const OUTERMOST: u64 = 9;
}

impl BytecodeOp {
    /// Encodes an operation. Returns `None` if it names a register that has no cell.
    pub fn encode(arch: Arch, op: Op) -> Option<Self> {
        let (opcode, operand) = match op {
            Op::Const(value) => (opcode::CONST, value as u64),
            Op::Register(_) | Op::Cfa | Op::Bias => (opcode::CELL, arch.input_cell(op)?.into()),
            Op::Load(size) => (opcode::LOAD, size.into()),
            Op::Pick(depth) => (opcode::PICK, depth.into()),
            Op::Drop => (opcode::DROP, 0),
            Op::Swap => (opcode::SWAP, 0),
            Op::Rotate => (opcode::ROTATE, 0),
            Op::Binary(op) => (opcode::BINARY, op as u64),
            Op::Branch(target) => (opcode::BRANCH, target.into()),
            Op::Outermost => (opcode::OUTERMOST, 0),
        };
        Some(Self { opcode, operand })
    }

    /// Decodes the instruction. Returns `None` if it is invalid.
    pub fn decode(self, arch: Arch) -> Option<Op> {
        Some(match (self.opcode, u8::try_from(self.operand)) {
            (opcode::CONST, _) => Op::Const(self.operand as i64),
            (opcode::CELL, Ok(cell)) if cell == arch.cfa_cell() => Op::Cfa,
            (opcode::CELL, Ok(cell)) if cell == arch.bias_cell() => Op::Bias,
            (opcode::CELL, Ok(cell)) => Op::Register(arch.register(cell)?),
            (opcode::LOAD, Ok(size @ 1..=8)) => Op::Load(size),
            (opcode::PICK, Ok(depth)) => Op::Pick(depth),
            (opcode::DROP, _) => Op::Drop,
            (opcode::SWAP, _) => Op::Swap,
            (opcode::ROTATE, _) => Op::Rotate,
            (opcode::BINARY, Ok(op)) => Op::Binary(*BinaryOp::ALL.get(usize::from(op))?),
            (opcode::BRANCH, Ok(target)) => Op::Branch(target.into()),
            (opcode::OUTERMOST, _) => Op::Outermost,
            _ => return None,
        })
    }
}

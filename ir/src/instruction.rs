//! Instructions and their operands.

use cranelift_entity::entity_impl;

use super::{Block, FuncId, Helper, MapId, Slot, Variable};

/// The result of one instruction, or a parameter. It never changes.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(u32);
entity_impl!(Value, "v");

/// Both types are 64 bits wide. The verifier treats them differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Int,
    Ptr,
}

/// A value that is known by load time. It is rematerialised at each use, so it ties up no register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Constant {
    Int(i64),
    /// An address in a stack slot.
    Slot(Slot, i32),
    /// The handle that map helpers take.
    Map(MapId),
    /// An address in the value of a one-entry array.
    MapValue(MapId, i32),
    Function(FuncId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    Value(Value),
    Constant(Constant),
}

impl Operand {
    pub const fn int(value: i64) -> Self {
        Self::Constant(Constant::Int(value))
    }

    pub const fn as_int(self) -> Option<i64> {
        match self {
            Self::Constant(Constant::Int(value)) => Some(value),
            _ => None,
        }
    }

    pub const fn as_value(self) -> Option<Value> {
        match self {
            Self::Value(value) => Some(value),
            Self::Constant(_) => None,
        }
    }
}

/// The size of a memory access. Each discriminant is the size in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    U8 = 1,
    U16 = 2,
    U32 = 4,
    U64 = 8,
}

impl Width {
    pub const ALL: [Self; 4] = [Self::U8, Self::U16, Self::U32, Self::U64];

    pub fn from_bytes(bytes: usize) -> Option<Self> {
        Self::ALL.into_iter().find(|width| width.bytes() == bytes)
    }

    pub const fn bytes(self) -> usize {
        self as usize
    }

    pub const fn bits(self) -> u32 {
        self as u32 * 8
    }
}

/// `width` bytes at `base + offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryOperand {
    pub base: Operand,
    pub offset: i16,
    pub width: Width,
}

/// A 64-bit operation. Each discriminant is the BPF operation code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BinaryOp {
    Add = 0x00,
    Sub = 0x10,
    Mul = 0x20,
    /// Unsigned; `x / 0` is 0.
    Div = 0x30,
    Or = 0x40,
    And = 0x50,
    Shl = 0x60,
    Shr = 0x70,
    /// Unsigned; `x % 0` is `x`.
    Rem = 0x90,
    Xor = 0xa0,
    Sar = 0xc0,
}

impl BinaryOp {
    pub const ALL: [Self; 11] = {
        use BinaryOp::*;
        [Add, Sub, Mul, Div, Or, And, Shl, Shr, Rem, Xor, Sar]
    };

    pub fn apply(self, lhs: u64, rhs: u64) -> u64 {
        match self {
            Self::Add => lhs.wrapping_add(rhs),
            Self::Sub => lhs.wrapping_sub(rhs),
            Self::Mul => lhs.wrapping_mul(rhs),
            Self::Div => lhs.checked_div(rhs).unwrap_or(0),
            Self::Rem => lhs.checked_rem(rhs).unwrap_or(lhs),
            Self::Or => lhs | rhs,
            Self::And => lhs & rhs,
            Self::Xor => lhs ^ rhs,
            Self::Shl => lhs << (rhs & 63),
            Self::Shr => lhs >> (rhs & 63),
            Self::Sar => (lhs as i64 >> (rhs & 63)) as u64,
        }
    }

    pub const fn commutes(self) -> bool {
        matches!(self, Self::Add | Self::Mul | Self::Or | Self::And | Self::Xor)
    }
}

/// A 64-bit comparison. Each discriminant is the BPF operation code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compare {
    Eq = 0x10,
    Gt = 0x20,
    Ge = 0x30,
    /// `lhs & rhs != 0`
    AnyBits = 0x40,
    Ne = 0x50,
    Sgt = 0x60,
    Sge = 0x70,
    Lt = 0xa0,
    Le = 0xb0,
    Slt = 0xc0,
    Sle = 0xd0,
}

impl Compare {
    pub const ALL: [Self; 11] = {
        use Compare::*;
        [Eq, Gt, Ge, AnyBits, Ne, Sgt, Sge, Lt, Le, Slt, Sle]
    };

    pub fn holds(self, lhs: u64, rhs: u64) -> bool {
        let (signed_lhs, signed_rhs) = (lhs as i64, rhs as i64);
        match self {
            Self::Eq => lhs == rhs,
            Self::Ne => lhs != rhs,
            Self::Gt => lhs > rhs,
            Self::Ge => lhs >= rhs,
            Self::Lt => lhs < rhs,
            Self::Le => lhs <= rhs,
            Self::Sgt => signed_lhs > signed_rhs,
            Self::Sge => signed_lhs >= signed_rhs,
            Self::Slt => signed_lhs < signed_rhs,
            Self::Sle => signed_lhs <= signed_rhs,
            Self::AnyBits => lhs & rhs != 0,
        }
    }

    /// Returns the opposite comparison, or `None` for a bit test, which has no opposite in BPF.
    pub const fn negated(self) -> Option<Self> {
        Some(match self {
            Self::Eq => Self::Ne,
            Self::Ne => Self::Eq,
            Self::Gt => Self::Le,
            Self::Ge => Self::Lt,
            Self::Lt => Self::Ge,
            Self::Le => Self::Gt,
            Self::Sgt => Self::Sle,
            Self::Sge => Self::Slt,
            Self::Slt => Self::Sge,
            Self::Sle => Self::Sgt,
            Self::AnyBits => return None,
        })
    }

    /// Returns the equivalent comparison with its operands swapped.
    pub const fn swapped(self) -> Self {
        match self {
            Self::Gt => Self::Lt,
            Self::Ge => Self::Le,
            Self::Lt => Self::Gt,
            Self::Le => Self::Ge,
            Self::Sgt => Self::Slt,
            Self::Sge => Self::Sle,
            Self::Slt => Self::Sgt,
            Self::Sle => Self::Sge,
            Self::Eq | Self::Ne | Self::AnyBits => self,
        }
    }
}

/// An atomic operation. All but `Add`, `Or` and `And` return the old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOp {
    Add,
    Or,
    And,
    FetchAdd,
    Exchange,
    /// Stores only if the memory holds this operand.
    CompareExchange(Operand),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Callee {
    Helper(Helper),
    Function(FuncId),
}

impl From<Helper> for Callee {
    fn from(helper: Helper) -> Self {
        Self::Helper(helper)
    }
}

impl From<FuncId> for Callee {
    fn from(function: FuncId) -> Self {
        Self::Function(function)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Inst {
    Binary(BinaryOp, Operand, Operand),
    Negate(Operand),
    /// The low 32 bits, zero-extended.
    Low32(Operand),
    /// Reinterprets an integer as a pointer, or the reverse. It emits no instruction.
    Cast(Operand),
    Get(Variable),
    Set(Variable, Operand),
    /// A zero-extending load. It is kept even if its result is unused, so that it can prefetch a
    /// cache line.
    Load(MemoryOperand),
    Store(MemoryOperand, Operand),
    Atomic(AtomicOp, MemoryOperand, Operand),
    Call(Callee, Vec<Operand>),
}

impl Inst {
    pub fn for_each_operand(&self, mut visit: impl FnMut(Operand)) {
        self.clone().update_operands(|operand| visit(*operand));
    }

    pub fn update_operands(&mut self, mut update: impl FnMut(&mut Operand)) {
        match self {
            Self::Get(_) => {}
            Self::Negate(a) | Self::Low32(a) | Self::Cast(a) | Self::Set(_, a) => update(a),
            Self::Load(place) => update(&mut place.base),
            Self::Binary(_, a, b) => [a, b].into_iter().for_each(update),
            Self::Atomic(AtomicOp::CompareExchange(expected), place, a) => {
                [&mut place.base, expected, a].into_iter().for_each(update);
            }
            Self::Store(place, a) | Self::Atomic(_, place, a) => {
                [&mut place.base, a].into_iter().for_each(update);
            }
            Self::Call(_, args) => args.iter_mut().for_each(update),
        }
    }

    /// Returns whether the instruction can be removed when nothing uses its result.
    pub const fn is_pure(&self) -> bool {
        matches!(
            self,
            Self::Binary(..) | Self::Negate(_) | Self::Low32(_) | Self::Cast(_) | Self::Get(_)
        )
    }
}

/// How a block ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Terminator {
    /// The block has no terminator yet. This is invalid in a reachable block.
    #[default]
    Open,
    Jump(Block),
    /// Goes to the first block if the comparison holds, else to the second.
    Branch(Compare, [Operand; 2], [Block; 2]),
    Return(Operand),
}

impl Terminator {
    pub fn successors(&self) -> &[Block] {
        match self {
            Self::Jump(target) => std::slice::from_ref(target),
            Self::Branch(_, _, targets) => targets,
            Self::Open | Self::Return(_) => &[],
        }
    }

    pub fn successors_mut(&mut self) -> &mut [Block] {
        match self {
            Self::Jump(target) => std::slice::from_mut(target),
            Self::Branch(_, _, targets) => targets,
            Self::Open | Self::Return(_) => &mut [],
        }
    }

    pub fn operands(&self) -> &[Operand] {
        match self {
            Self::Branch(_, operands, _) => operands,
            Self::Return(operand) => std::slice::from_ref(operand),
            Self::Open | Self::Jump(_) => &[],
        }
    }

    pub fn operands_mut(&mut self) -> &mut [Operand] {
        match self {
            Self::Branch(_, operands, _) => operands,
            Self::Return(operand) => std::slice::from_mut(operand),
            Self::Open | Self::Jump(_) => &mut [],
        }
    }
}

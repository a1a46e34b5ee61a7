//! An A64 instruction, in as much detail as the analysis needs.

use crate::rule::Register;
use crate::synth::analysis::instruction_set::{self, Flow};
use crate::synth::analysis::state::{Relation, Side};

pub const LENGTH: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub address: u64,
    pub operation: Operation,
    /// Bit `n` is set if it may write register `n`, where 31 is the stack pointer.
    pub writes: u32,
    pub sets_flags: bool,
}

/// What an instruction does. In every variant, a register of `None` is the zero register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Nop,
    /// `bti c`, `paciasp` or `pacibsp`, with which a function starts.
    LandingPad,
    /// Sets the instruction's one destination register. The computation has 32 bits unless
    /// `is_wide`.
    Compute {
        formula: Formula,
        is_wide: bool,
    },
    /// `cmp`
    Compare(Register, Operand),
    Load(Transfer),
    Store(Transfer),
    /// Loads 64 bits from this address into the register that it writes.
    LoadLiteral(u64),
    Jump(u64),
    Branch(u64, Condition),
    Call(u64),
    JumpTo(Register),
    CallTo(Register),
    Return(Register),
    SystemCall,
    Trap,
    /// The encoding is unallocated, or isn't for user programs.
    Invalid,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Formula {
    /// `adr` and `adrp`
    Address(u64),
    Constant(u64),
    /// `movk`: the register with 16 bits replaced.
    Insert {
        bits: u16,
        shift: u8,
    },
    /// An addition. `mov` is an addition of 0.
    Add(Register, Operand),
    Subtract(Register, Operand),
    And(Register, u64),
    /// `addvl` and `addpl`: adds this many eighths of the length of a vector.
    AddVectors(Register, i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Immediate(i64),
    /// The low `size` bytes of a register, extended and then shifted left.
    Register {
        register: Register,
        size: u8,
        is_signed: bool,
        shift: u8,
    },
}

/// A load or a store of one register or two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// The registers to transfer. A vector register is `None`, like the zero register.
    pub registers: [Option<Register>; 2],
    pub count: u8,
    /// The size of each register's transfer, in bytes.
    pub size: u8,
    pub is_signed: bool,
    pub base: Register,
    pub offset: Operand,
    /// What is added to the base afterwards.
    pub writeback: i16,
}

impl Transfer {
    /// Returns each register with its offset from the transfer's address.
    pub fn parts(&self) -> impl Iterator<Item = (i64, Option<Register>)> {
        [0, i64::from(self.size)].into_iter().zip(self.registers).take(self.count.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// `b.cond`, with its four bits.
    Flags(u8),
    /// `cbz` and `cbnz`
    Zero {
        register: Register,
        if_zero: bool,
    },
    Other,
}

impl Condition {
    /// Returns the relation between the compared values on one side of the branch.
    pub fn relation(self, side: Side) -> Relation {
        let is_taken = side == Side::Taken;
        match self {
            Self::Zero { if_zero, .. } if if_zero == is_taken => Relation::Equal,
            Self::Zero { .. } => Relation::Unequal,
            Self::Flags(code) => match code ^ u8::from(!is_taken) {
                0 => Relation::Equal,
                // ne, mi, lt, gt
                1 | 4 | 11 | 12 => Relation::Unequal,
                3 => Relation::Below,
                9 => Relation::AtMost,
                _ => Relation::Other,
            },
            Self::Other => Relation::Other,
        }
    }
}

impl Instruction {
    pub fn written(&self) -> impl Iterator<Item = Register> + use<> {
        let mut rest = self.writes;
        std::iter::from_fn(move || {
            let lowest = (rest != 0).then(|| Register(rest.trailing_zeros() as u8));
            rest &= rest.wrapping_sub(1);
            lowest
        })
    }

    pub fn writes_to(&self, register: Register) -> bool {
        self.writes.checked_shr(register.0.into()).is_some_and(|rest| rest & 1 != 0)
    }

    /// Returns the source register if this is a `mov`.
    pub fn copies(&self) -> Option<Register> {
        match self.formula()? {
            Formula::Add(source, Operand::Immediate(0)) => Some(source),
            _ => None,
        }
    }

    /// Returns the formula if this is a 64-bit computation.
    pub fn formula(&self) -> Option<Formula> {
        match self.operation {
            Operation::Compute { formula, is_wide: true } => Some(formula),
            _ => None,
        }
    }
}

impl instruction_set::Instruction for Instruction {
    fn ip(&self) -> u64 {
        self.address
    }

    fn next_ip(&self) -> u64 {
        self.address + LENGTH
    }

    fn flow(&self) -> Flow {
        match self.operation {
            Operation::Call(_) | Operation::CallTo(_) => Flow::Call,
            Operation::Jump(_) => Flow::Jump,
            Operation::JumpTo(_) => Flow::IndirectJump,
            Operation::Return(_) => Flow::Return,
            Operation::Trap | Operation::Invalid => Flow::Trap,
            _ => Flow::Next,
        }
    }

    fn target(&self) -> Option<u64> {
        match self.operation {
            Operation::Jump(to) | Operation::Branch(to, _) | Operation::Call(to) => Some(to),
            _ => None,
        }
    }

    fn is_nop(&self) -> bool {
        self.operation == Operation::Nop
    }

    fn is_system_call(&self) -> bool {
        self.operation == Operation::SystemCall
    }

    fn is_implausible(&self) -> bool {
        self.operation == Operation::Invalid
    }

    fn address_base(&self) -> Option<Register> {
        match self.operation {
            Operation::Load(transfer) | Operation::Store(transfer) => Some(transfer.base),
            _ => None,
        }
    }
}

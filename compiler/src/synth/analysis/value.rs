//! What the analysis can know about a register or a stack slot.

use super::instruction_set::InstructionSet;
use crate::rule::Register;

/// What a stack address is relative to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    Cfa,
    /// An unknown stack pointer, as set by the instruction with these low address bits when it
    /// realigns the stack, say. Values from two iterations of a loop can't be confused, because the
    /// join at its head forgets them.
    Moved(u32),
    /// The CFA plus this many eighths of the length of a scalable vector.
    Scaled(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    Unknown,
    Const(u64),
    /// A constant that was on the stack during a call or a store through a pointer. Either may have
    /// changed it, unless it is the address of a jump table or of code.
    Spilled(u64),
    Stack(Base, i32),
    /// The value that this register had on entry. For the pc, that is the return address.
    Entry(Register),
    /// An index that has passed a bounds check.
    AtMost(u16),
    Element(Element),
    /// What `clone` returned: zero in the child.
    CloneResult,
    /// What a call left in the link register.
    Link,
}

/// Some element of an array at a known address: perhaps the target of a jump table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element {
    pub array: u64,
    pub size: u8,
    pub last_index: Option<u16>,
    /// The base address that has been added to the element, relative to the array.
    pub origin: Option<i32>,
    pub is_signed: bool,
    /// How far the element was shifted left before `origin` was added.
    pub shift: u8,
}

impl Element {
    pub fn added_to(self, origin: u64) -> Value {
        match (self.origin, i32::try_from(origin.wrapping_sub(self.array) as i64)) {
            (None, Ok(origin)) => Value::Element(Self { origin: Some(origin), ..self }),
            _ => Value::Unknown,
        }
    }
}

impl Value {
    /// Treats a spilled constant as reliable. That is safe for the address of a jump table or the
    /// target of a jump.
    pub fn as_table(self) -> Self {
        if let Self::Spilled(address) = self { Self::Const(address) } else { self }
    }

    /// Returns whether this is what the caller left in a callee-saved register. A function may only
    /// save and restore that.
    pub fn is_callers<S: InstructionSet>(self) -> bool {
        matches!(self, Self::Entry(register) if register != S::PC)
    }

    pub fn plus(self, addend: i64) -> Self {
        match self {
            _ if addend == 0 => self,
            Self::Const(value) => Self::Const(value.wrapping_add_signed(addend)),
            Self::Spilled(value) => Self::Spilled(value.wrapping_add_signed(addend)),
            Self::Stack(base, offset) => i32::try_from(addend.saturating_add(offset.into()))
                .map_or(Self::Unknown, |offset| Self::Stack(base, offset)),
            _ => Self::Unknown,
        }
    }

    pub fn sum(self, other: Self) -> Self {
        match (self, other) {
            (Self::Element(element), Self::Const(origin) | Self::Spilled(origin))
            | (Self::Const(origin) | Self::Spilled(origin), Self::Element(element))
                if element.origin.is_none() =>
            {
                element.added_to(origin)
            }
            (value, Self::Const(addend)) | (Self::Const(addend), value) => {
                value.plus(addend as i64)
            }
            _ => Self::Unknown,
        }
    }

    pub fn join(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::Const(a), Self::Spilled(b)) | (Self::Spilled(a), Self::Const(b)) if a == b => {
                Self::Spilled(a)
            }
            (Self::AtMost(a), Self::AtMost(b)) => Self::AtMost(a.max(b)),
            _ => Self::Unknown,
        }
    }
}

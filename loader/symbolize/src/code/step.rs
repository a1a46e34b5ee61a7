//! An instruction, reduced to what shows where functions start and end.

/// One decoded instruction, or some bytes that are not one.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub address: u64,
    pub effect: Effect,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    Plain,
    Nop,
    /// A byte or word that linkers put between functions, and that never runs.
    Filler,
    /// The stack grows by this many bytes.
    Grow(u32),
    /// The stack shrinks by this many bytes. `u32::MAX` stands for the whole frame.
    Shrink(u32),
    /// A call, with its target if it is direct.
    Call(Option<u64>),
    /// A conditional jump.
    Branch(u64),
    Jump(u64),
    /// A jump to a computed address, as in a `switch`.
    ComputedJump,
    /// A return, or a jump through a pointer to a function.
    Leave,
    Trap,
    /// Bytes that are more likely data than code.
    Data,
}

impl Effect {
    pub fn is_padding(self) -> bool {
        matches!(self, Self::Nop | Self::Filler)
    }

    /// Returns whether the next instruction may run right after this one.
    pub fn falls_through(self) -> bool {
        use Effect::*;
        matches!(self, Plain | Nop | Grow(_) | Shrink(_) | Call(_) | Branch(_))
    }

    /// Returns the effect of adding `bytes` to the stack pointer.
    pub fn of_stack_change(bytes: i64) -> Self {
        let size = bytes.unsigned_abs().try_into().unwrap_or(u32::MAX);
        if bytes < 0 { Self::Grow(size) } else { Self::Shrink(size) }
    }
}

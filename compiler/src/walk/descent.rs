//! Follows a walk down to another stack, and catches a loop of such steps.
//!
//! A function that calls on another stack keeps its CFA in a register. If the new stack lies above
//! the old one, the stack pointer falls at that step.

use super::Incomplete;
use crate::arch::MIN_STACK_BYTES;

/// The steps of one walk at which the stack pointer fell.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Descents {
    count: u64,
    /// The stack pointer after the last descent whose number was a power of two. Every loop has a
    /// descent, so it soon comes back to this one. This is Brent's algorithm.
    landmark: u64,
}

impl Descents {
    /// Records a step from `old` to a stack pointer that is no higher. Fails if that can't be on
    /// another stack, or if the walk has been there before.
    pub fn add(&mut self, old: u64, new: u64) -> Result<(), Incomplete> {
        if old.wrapping_sub(new) < MIN_STACK_BYTES || new == self.landmark {
            return Err(Incomplete::BadFrame);
        }
        self.count += 1;
        if self.count.is_power_of_two() {
            self.landmark = new;
        }
        Ok(())
    }
}

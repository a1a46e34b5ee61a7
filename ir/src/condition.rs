//! Conditions. They exist only as branches, never as values.

use super::{Block, Builder, Compare, Operand, Terminator};

/// A test of operands that are already computed. `!` negates it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Cond(CondTree);

#[derive(Clone, Debug)]
enum CondTree {
    Compare(Compare, [Operand; 2]),
    Not(Box<CondTree>),
    Both(Box<[CondTree; 2]>),
    Unlikely(Box<CondTree>),
}

impl Cond {
    pub(super) fn compare(compare: Compare, lhs: Operand, rhs: Operand) -> Self {
        Self(CondTree::Compare(compare, [lhs, rhs]))
    }

    pub fn and(self, other: Self) -> Self {
        Self(CondTree::Both(Box::new([self.0, other.0])))
    }

    pub fn or(self, other: Self) -> Self {
        !(!self).and(!other)
    }

    /// Marks the condition as unlikely. Code that runs only when it holds is cold: it is moved out
    /// of line, and spills are placed there.
    pub fn unlikely(self) -> Self {
        Self(CondTree::Unlikely(Box::new(self.0)))
    }

    /// Marks the condition as likely. Code that runs only when it fails is cold.
    pub fn likely(self) -> Self {
        !(!self).unlikely()
    }

    pub(super) fn branch(&self, b: &Builder<'_>, holds: Block, fails: Block) {
        self.0.branch(b, holds, fails);
    }
}

impl std::ops::Not for Cond {
    type Output = Self;

    fn not(self) -> Self {
        Self(CondTree::Not(Box::new(self.0)))
    }
}

impl CondTree {
    fn branch(&self, b: &Builder<'_>, holds: Block, fails: Block) {
        match self {
            &Self::Compare(compare, operands) => b.terminate(match operands.map(Operand::as_int) {
                [Some(lhs), Some(rhs)] if compare.holds(lhs as u64, rhs as u64) => {
                    Terminator::Jump(holds)
                }
                [Some(_), Some(_)] => Terminator::Jump(fails),
                _ => Terminator::Branch(compare, operands, [holds, fails]),
            }),
            Self::Not(test) => test.branch(b, fails, holds),
            Self::Both(tests) => {
                let second = b.new_block();
                tests[0].branch(b, second, fails);
                b.enter(second);
                tests[1].branch(b, holds, fails);
            }
            Self::Unlikely(test) => {
                let cold = b.new_block();
                test.branch(b, cold, fails);
                b.enter(cold);
                b.function.borrow_mut().blocks[cold].cold = true;
                b.terminate(Terminator::Jump(holds));
            }
        }
    }
}

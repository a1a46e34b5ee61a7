//! The stack bytecode that DWARF expressions are reduced to.

use crate::rule::Register;

/// The most operations in an expression.
pub const MAX_OPS: usize = 128;
/// The most operations that one evaluation may execute.
pub const MAX_STEPS: usize = 256;
/// The most values on the stack.
pub const MAX_STACK: usize = 16;

/// A program for a stack machine. It starts with an empty stack, and its result is the top of the
/// stack after the last operation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Expression(#[doc(hidden)] pub Vec<Op>);

/// One operation on a stack of 64-bit values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// Pushes a constant.
    Const(i64),
    /// Pushes a register of this frame: a general one, the pc, the thread pointer or VG.
    Register(Register),
    /// Pushes the CFA. Not allowed in the CFA's own expression.
    Cfa,
    /// Pushes the load bias: a runtime address minus its ELF address.
    Bias,
    /// Replaces the top with the 1 to 8 bytes that it points to, zero-extended.
    Load(u8),
    /// Pushes a copy of the value this far below the top.
    Pick(u8),
    /// Pops the top.
    Drop,
    /// `a b` becomes `b a`.
    Swap,
    /// `a b c` becomes `c a b`.
    Rotate,
    /// `a b` becomes `a OP b`.
    Binary(BinaryOp),
    /// Pops the top, and jumps to this index unless it was zero. The index may be the expression's
    /// length.
    Branch(u16),
    /// Ends the walk: this is the outermost frame.
    Outermost,
}

/// Arithmetic, which wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// Signed division. Fails on a zero divisor.
    Div,
    /// Unsigned remainder. Fails on a zero divisor.
    Rem,
    And,
    Or,
    Xor,
    /// A count of 64 or more gives 0.
    Shl,
    /// A count of 64 or more gives 0.
    Shr,
    /// A count of 64 or more acts as 63.
    Sar,
    /// 1 if the operands are equal, or else 0.
    Eq,
    /// 1 if `a < b` as signed numbers, or else 0.
    Lt,
}

impl BinaryOp {
    /// Every operator, at the index of its number.
    pub const ALL: [Self; 13] = {
        use BinaryOp::*;
        [Add, Sub, Mul, Div, Rem, And, Or, Xor, Shl, Shr, Sar, Eq, Lt]
    };

    /// Returns `a OP b`, or `None` for a division by zero.
    pub fn apply(self, a: u64, b: u64) -> Option<u64> {
        Some(match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Div if b == 0 => return None,
            Self::Div => (a as i64).wrapping_div(b as i64) as u64,
            Self::Rem => a.checked_rem(b)?,
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
            Self::Shl | Self::Shr if b >= 64 => 0,
            Self::Shl => a << b,
            Self::Shr => a >> b,
            Self::Sar => ((a as i64) >> b.min(63)) as u64,
            Self::Eq => u64::from(a == b),
            Self::Lt => u64::from((a as i64) < b as i64),
        })
    }
}

/// Why an expression has no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EvaluationError {
    LostRegister,
    Unreadable,
    /// The expression went past a limit, popped an empty stack or divided by zero.
    Invalid,
    /// The expression reached [`Op::Outermost`].
    Outermost,
}

/// The values that an expression is evaluated over: numbers in a walk, or symbols in the table
/// builder.
pub(crate) trait Evaluator {
    type Value: Copy;

    fn constant(value: u64) -> Self::Value;
    /// The value of [`Op::Register`], [`Op::Cfa`] or [`Op::Bias`].
    fn input(&mut self, op: Op) -> Result<Self::Value, EvaluationError>;
    fn load(&mut self, address: Self::Value, size: u8) -> Result<Self::Value, EvaluationError>;
    fn binary(&mut self, op: BinaryOp, a: Self::Value, b: Self::Value) -> Option<Self::Value>;
    fn is_true(value: Self::Value) -> Option<bool>;
}

impl Expression {
    pub(crate) fn evaluate<M: Evaluator>(
        &self,
        machine: &mut M,
    ) -> Result<M::Value, EvaluationError> {
        use EvaluationError::Invalid;
        let mut stack = Vec::with_capacity(MAX_STACK + 1);
        let mut next = 0;
        let mut steps = 0;
        while let Some(&op) = self.0.get(next) {
            next += 1;
            steps += 1;
            if steps > MAX_STEPS {
                return Err(Invalid);
            }
            match (op, stack.as_mut_slice()) {
                (Op::Const(value), _) => stack.push(M::constant(value as u64)),
                (Op::Register(_) | Op::Cfa | Op::Bias, _) => stack.push(machine.input(op)?),
                (Op::Load(size), [.., top]) => *top = machine.load(*top, size)?,
                (Op::Pick(depth), values) => {
                    let value = *values.iter().nth_back(depth.into()).ok_or(Invalid)?;
                    stack.push(value);
                }
                (Op::Drop, [.., _]) => drop(stack.pop()),
                (Op::Swap, [.., a, b]) => std::mem::swap(a, b),
                (Op::Rotate, [.., a, b, c]) => (*a, *b, *c) = (*c, *a, *b),
                (Op::Binary(op), [.., a, b]) => {
                    *a = machine.binary(op, *a, *b).ok_or(Invalid)?;
                    stack.pop();
                }
                (Op::Branch(target), [.., top]) => {
                    if M::is_true(*top).ok_or(Invalid)? {
                        next = target.into();
                    }
                    stack.pop();
                }
                (Op::Outermost, _) => return Err(EvaluationError::Outermost),
                _ => return Err(Invalid),
            }
            if stack.len() > MAX_STACK {
                return Err(Invalid);
            }
        }
        stack.pop().ok_or(Invalid)
    }

    /// Returns whether the length, operands and stack depths are within the limits on every path,
    /// and each operation has a single depth. If so, only the number of steps needs checking at run
    /// time.
    #[doc(hidden)]
    pub fn is_well_formed(&self) -> bool {
        let ops = &self.0;
        if ops.len() > MAX_OPS {
            return false;
        }
        let mut depths = vec![None; ops.len() + 1];
        let mut pending = vec![(0, 0)];
        while let Some((at, depth)) = pending.pop() {
            // Only the top of the stack matters at the end, so paths may differ in depth there.
            if at == ops.len() && depth > 0 {
                continue;
            }
            let Some(&op) = ops.get(at) else { return false };
            match depths[at].replace(depth) {
                Some(known) if known == depth => continue,
                Some(_) => return false,
                None => {}
            }
            let (needs, leaves) = match op {
                Op::Const(_) | Op::Register(_) | Op::Cfa | Op::Bias => (0, 1),
                Op::Load(1..=8) => (1, 1),
                Op::Load(_) => return false,
                Op::Pick(below) => (usize::from(below) + 1, usize::from(below) + 2),
                Op::Drop | Op::Branch(_) => (1, 0),
                Op::Swap => (2, 2),
                Op::Rotate => (3, 3),
                Op::Binary(_) => (2, 1),
                Op::Outermost => continue,
            };
            if depth < needs || depth - needs + leaves > MAX_STACK {
                return false;
            }
            let after = depth - needs + leaves;
            if let Op::Branch(target) = op {
                pending.push((target.into(), after));
            }
            if !self.always_branches(at) {
                pending.push((at + 1, after));
            }
        }
        true
    }

    /// Whether the operation at `at` is a branch that can only be reached with a true condition.
    #[doc(hidden)]
    pub fn always_branches(&self, at: usize) -> bool {
        matches!(self.0.get(..=at), Some([.., Op::Const(1), Op::Branch(_)]))
            && !self.0.contains(&Op::Branch(at as u16))
    }
}

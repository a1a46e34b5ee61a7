//! Recognises the common shapes of expression by evaluating them on unknown registers.

use super::layout::PLT_MASK;
use crate::arch::Arch;
use crate::expression::{BinaryOp, EvaluationError, Evaluator, Expression, Op};

/// What an expression computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ExpressionShape {
    /// `cell + offset`
    Sum { cell: u8, offset: i64 },
    /// `*(cell + offset) + addend`
    Loaded { cell: u8, offset: i64, addend: i64 },
    /// `cell + offset`, plus `extra` if the pc is at least `threshold` bytes into its PLT entry.
    Plt { cell: u8, offset: i64, threshold: u8, extra: i64 },
}

pub(super) fn recognise(arch: Arch, expression: &Expression) -> Option<ExpressionShape> {
    let at = |pc_bits| match expression.evaluate(&mut Symbolic { arch, pc_bits, loads: 0 }) {
        Ok(SymbolicValue::Shape(shape)) => Some(shape),
        _ => None,
    };
    let shapes: Vec<_> = (0..=PLT_MASK).map(at).collect::<Option<_>>()?;
    let first = shapes[0];
    let Some(threshold) = shapes.iter().position(|&shape| shape != first) else {
        return Some(first);
    };
    let later = shapes[threshold];
    match (first, later) {
        (
            ExpressionShape::Sum { cell, offset },
            ExpressionShape::Sum { cell: same, offset: raised },
        ) if cell == same && shapes[threshold..].iter().all(|&shape| shape == later) => {
            Some(ExpressionShape::Plt {
                cell,
                offset,
                threshold: threshold as u8,
                extra: raised.wrapping_sub(offset),
            })
        }
        _ => None,
    }
}

#[derive(Clone, Copy)]
enum SymbolicValue {
    Constant(u64),
    Shape(ExpressionShape),
}

/// Evaluates an expression knowing only the low bits of the pc. Any failure means that the shape
/// isn't a common one.
struct Symbolic {
    arch: Arch,
    pc_bits: u64,
    loads: u32,
}

impl Evaluator for Symbolic {
    type Value = SymbolicValue;

    fn constant(value: u64) -> SymbolicValue {
        SymbolicValue::Constant(value)
    }

    fn input(&mut self, op: Op) -> Result<SymbolicValue, EvaluationError> {
        let cell = self.arch.input_cell(op).ok_or(EvaluationError::Invalid)?;
        Ok(SymbolicValue::Shape(ExpressionShape::Sum { cell, offset: 0 }))
    }

    fn load(&mut self, address: SymbolicValue, size: u8) -> Result<SymbolicValue, EvaluationError> {
        self.loads += 1;
        match address {
            SymbolicValue::Shape(ExpressionShape::Sum { cell, offset })
                if size == 8 && self.loads == 1 =>
            {
                Ok(SymbolicValue::Shape(ExpressionShape::Loaded { cell, offset, addend: 0 }))
            }
            _ => Err(EvaluationError::Invalid),
        }
    }

    fn binary(
        &mut self,
        op: BinaryOp,
        a: SymbolicValue,
        b: SymbolicValue,
    ) -> Option<SymbolicValue> {
        let (mut shape, constant) = match (a, b) {
            (SymbolicValue::Constant(a), SymbolicValue::Constant(b)) => {
                return op.apply(a, b).map(SymbolicValue::Constant);
            }
            (SymbolicValue::Shape(shape), SymbolicValue::Constant(constant)) => (shape, constant),
            (SymbolicValue::Constant(constant), SymbolicValue::Shape(shape))
                if op != BinaryOp::Sub =>
            {
                (shape, constant)
            }
            _ => return None,
        };
        match (op, &mut shape) {
            (BinaryOp::And, ExpressionShape::Sum { cell, offset })
                if *cell == self.arch.pc().0 && constant <= PLT_MASK =>
            {
                Some(SymbolicValue::Constant(self.pc_bits.wrapping_add(*offset as u64) & constant))
            }
            (
                BinaryOp::Add | BinaryOp::Sub,
                ExpressionShape::Sum { offset: term, .. }
                | ExpressionShape::Loaded { addend: term, .. },
            ) => {
                *term = op.apply(*term as u64, constant)? as i64;
                Some(SymbolicValue::Shape(shape))
            }
            _ => None,
        }
    }

    fn is_true(value: SymbolicValue) -> Option<bool> {
        match value {
            SymbolicValue::Constant(constant) => Some(constant != 0),
            SymbolicValue::Shape(_) => None,
        }
    }
}

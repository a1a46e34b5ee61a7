//! Recognises the common shapes of expression by evaluating them on unknown registers.

use super::layout::PLT_MASK;
use crate::arch::Arch;
use crate::expression::{BinaryOp, Expression, Failure, Machine, Op};

/// What an expression computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    /// `cell + offset`
    Sum { cell: u8, offset: i64 },
    /// `*(cell + offset) + addend`
    Loaded { cell: u8, offset: i64, addend: i64 },
    /// `cell + offset`, plus `extra` if the pc is at least `threshold` bytes into its PLT entry.
    Plt { cell: u8, offset: i64, threshold: u8, extra: i64 },
}

pub(super) fn recognise(arch: Arch, expression: &Expression) -> Option<Shape> {
    let at = |pc_bits| match expression.evaluate(&mut Symbolic { arch, pc_bits, loads: 0 }) {
        Ok(Value::Shape(shape)) => Some(shape),
        _ => None,
    };
    let shapes: Vec<_> = (0..=PLT_MASK).map(at).collect::<Option<_>>()?;
    let first = shapes[0];
    let Some(threshold) = shapes.iter().position(|&shape| shape != first) else {
        return Some(first);
    };
    let later = shapes[threshold];
    match (first, later) {
        (Shape::Sum { cell, offset }, Shape::Sum { cell: same, offset: raised })
            if cell == same && shapes[threshold..].iter().all(|&shape| shape == later) =>
        {
            Some(Shape::Plt {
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
enum Value {
    Constant(u64),
    Shape(Shape),
}

/// Evaluates an expression knowing only the low bits of the pc. Any failure means that the shape
/// isn't a common one.
struct Symbolic {
    arch: Arch,
    pc_bits: u64,
    loads: u32,
}

impl Machine for Symbolic {
    type Value = Value;

    fn constant(value: u64) -> Value {
        Value::Constant(value)
    }

    fn input(&mut self, op: Op) -> Result<Value, Failure> {
        let cell = self.arch.input_cell(op).ok_or(Failure::Invalid)?;
        Ok(Value::Shape(Shape::Sum { cell, offset: 0 }))
    }

    fn load(&mut self, address: Value, size: u8) -> Result<Value, Failure> {
        self.loads += 1;
        match address {
            Value::Shape(Shape::Sum { cell, offset }) if size == 8 && self.loads == 1 => {
                Ok(Value::Shape(Shape::Loaded { cell, offset, addend: 0 }))
            }
            _ => Err(Failure::Invalid),
        }
    }

    fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Option<Value> {
        let (mut shape, constant) = match (a, b) {
            (Value::Constant(a), Value::Constant(b)) => return op.apply(a, b).map(Value::Constant),
            (Value::Shape(shape), Value::Constant(constant)) => (shape, constant),
            (Value::Constant(constant), Value::Shape(shape)) if op != BinaryOp::Sub => {
                (shape, constant)
            }
            _ => return None,
        };
        match (op, &mut shape) {
            (BinaryOp::And, Shape::Sum { cell, offset })
                if *cell == self.arch.pc().0 && constant <= PLT_MASK =>
            {
                Some(Value::Constant(self.pc_bits.wrapping_add(*offset as u64) & constant))
            }
            (
                BinaryOp::Add | BinaryOp::Sub,
                Shape::Sum { offset: term, .. } | Shape::Loaded { addend: term, .. },
            ) => {
                *term = op.apply(*term as u64, constant)? as i64;
                Some(Value::Shape(shape))
            }
            _ => None,
        }
    }

    fn is_true(value: Value) -> Option<bool> {
        match value {
            Value::Constant(constant) => Some(constant != 0),
            Value::Shape(_) => None,
        }
    }
}

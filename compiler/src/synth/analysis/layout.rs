//! Converts a [`State`] to a rule, and evaluates a rule in a [`State`].

use super::instruction_set::InstructionSet;
use super::state::{Role, State};
use super::value::{Base, Value};
use crate::Arch;
use crate::expression::{BinaryOp, Expression, Op};
use crate::rule::{Cfa, Frame, Register, RegisterRule, Rule};

const MAX_CALLEE_SAVED: usize = Arch::Aarch64.callee_saved().len();

/// A rule in a form that is cheap to make and compare at every instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FrameLayout {
    Outermost,
    Frame { cfa: (ValueLocation, i32), saves: Saves, is_cloned: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Saves {
    return_address: ValueLocation,
    /// Where each callee-saved register is, in the order of [`InstructionSet::CALLEE_SAVED`].
    registers: [Option<ValueLocation>; MAX_CALLEE_SAVED],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ValueLocation {
    Register(Register),
    AtCfa(i32),
    AtRegister(Register, i32),
    /// The stack pointer minus this multiple of the vector length register.
    Scaled(Register, i32),
}

impl FrameLayout {
    /// Returns the layout of a state, or `None` if the CFA or the return address is lost.
    pub fn of<S: InstructionSet>(state: &State<S>) -> Option<Self> {
        if state.role == Role::Outermost {
            return Some(Self::Outermost);
        }
        Some(Self::Frame {
            cfa: find_cfa(state)?,
            saves: Saves::of(state)?,
            is_cloned: state.role == Role::Cloned,
        })
    }

    pub fn rule<S: InstructionSet>(&self) -> Rule {
        let &Self::Frame { cfa: (place, offset), saves, is_cloned } = self else {
            return Rule::Outermost;
        };
        let offset = -i64::from(offset);
        let cfa = match place {
            ValueLocation::Register(register) => Cfa::Offset(register, offset),
            ValueLocation::AtRegister(register, slot) => {
                let ops = [plus(Op::Register(register), slot.into()), plus(Op::Load(8), offset)];
                Cfa::Expression(Expression(ops.concat()))
            }
            ValueLocation::Scaled(granules, count) => {
                let vectors =
                    [Op::Register(granules), Op::Const(count.into()), Op::Binary(BinaryOp::Mul)];
                let ops = [
                    &plus(Op::Register(S::SP), offset)[..],
                    &vectors,
                    &[Op::Binary(BinaryOp::Sub)],
                ];
                Cfa::Expression(Expression(ops.concat()))
            }
            ValueLocation::AtCfa(_) => return Rule::Unsupported,
        };
        let frame = saves.frame::<S>(cfa);
        Rule::Frame(match is_cloned {
            true => outermost_unless(vec![Op::Register(S::RESULT)], frame),
            false => frame,
        })
    }
}

impl Saves {
    pub fn of<S: InstructionSet>(state: &State<S>) -> Option<Self> {
        const { assert!(S::CALLEE_SAVED.len() <= MAX_CALLEE_SAVED) };
        Some(Self {
            return_address: find_entry_value(state, S::PC)?,
            registers: std::array::from_fn(|at| find_entry_value(state, *S::CALLEE_SAVED.get(at)?)),
        })
    }

    pub fn frame<S: InstructionSet>(&self, cfa: Cfa) -> Frame {
        let frame = Frame::new(cfa, self.return_address.rule());
        let registers = S::CALLEE_SAVED.iter().copied().zip(self.registers);
        registers.fold(frame, |frame, (register, place)| match place {
            Some(ValueLocation::Register(holder)) if holder == register => frame,
            Some(place) => frame.with(register, place.rule()),
            None => frame.with(register, RegisterRule::Undefined),
        })
    }
}

impl ValueLocation {
    fn rule(self) -> RegisterRule {
        match self {
            Self::Register(register) => RegisterRule::Register(register),
            Self::AtCfa(offset) => RegisterRule::AtCfa(offset.into()),
            Self::Scaled(..) => RegisterRule::Undefined,
            Self::AtRegister(register, offset) => {
                RegisterRule::At(Expression(plus(Op::Register(register), offset.into())))
            }
        }
    }
}

/// Returns the operations for `op + offset`.
pub fn plus(op: Op, offset: i64) -> Vec<Op> {
    match offset {
        0 => vec![op],
        _ => vec![op, Op::Const(offset), Op::Binary(BinaryOp::Add)],
    }
}

/// Returns a rule that acts as `frame` if `condition` is nonzero, and as the outermost frame if it
/// is zero.
pub fn outermost_unless(condition: Vec<Op>, mut frame: Frame) -> Frame {
    let mut ops = condition;
    let cfa_start = ops.len() as u16 + 2;
    ops.extend([Op::Branch(cfa_start), Op::Outermost]);
    match frame.cfa {
        Cfa::Offset(register, offset) => ops.extend(plus(Op::Register(register), offset)),
        Cfa::Expression(Expression(cfa)) => ops.extend(cfa.into_iter().map(|op| match op {
            Op::Branch(target) => Op::Branch(target + cfa_start),
            op => op,
        })),
    }
    frame.cfa = Cfa::Expression(Expression(ops));
    frame
}

/// Returns the registers that survive calls. They are tried first, since only they are known in an
/// outer frame.
fn preserved_registers<S: InstructionSet>() -> impl Iterator<Item = Register> {
    std::iter::once(S::SP).chain(S::CALLEE_SAVED.iter().copied())
}

/// Finds a location that holds the CFA plus a known offset.
fn find_cfa<S: InstructionSet>(state: &State<S>) -> Option<(ValueLocation, i32)> {
    let in_register = |register: Register| match state.get(register) {
        Value::Stack(Base::Cfa, offset) => Some((ValueLocation::Register(register), offset)),
        _ => None,
    };
    let in_slot = || {
        state.slots.iter().find_map(|slot| match slot.value {
            Value::Stack(Base::Cfa, offset) if slot.base != Base::Cfa => {
                Some((through_register(state, slot.base, slot.offset)?, offset))
            }
            _ => None,
        })
    };
    let scaled = || match state.get(S::SP) {
        Value::Stack(Base::Scaled(count), offset) => {
            Some((ValueLocation::Scaled(S::VECTOR_GRANULES?, count), offset))
        }
        _ => None,
    };
    // Once the stack pointer is lost, prefer the frame pointer. Another register may only seem to
    // locate the CFA: it may hold a variable that a callee has changed.
    let prefers_frame_pointer =
        S::PREFERS_FRAME_POINTER || (state.height().is_none() && in_register(S::FP).is_some());
    if prefers_frame_pointer && state.has_frame_pointer() {
        return in_register(S::FP);
    }
    (preserved_registers::<S>().find_map(in_register))
        .or_else(in_slot)
        .or_else(scaled)
        .or_else(|| S::SCRATCH.iter().copied().find_map(in_register))
}

fn through_register<S: InstructionSet>(
    state: &State<S>,
    base: Base,
    offset: i32,
) -> Option<ValueLocation> {
    // The frame pointer comes first, because it changes less often.
    let mut registers = std::iter::once(S::FP).chain(preserved_registers::<S>());
    registers.find_map(|register| match state.get(register) {
        Value::Stack(held, from) if held == base => {
            Some(ValueLocation::AtRegister(register, offset.checked_sub(from)?))
        }
        _ => None,
    })
}

fn find_entry_value<S: InstructionSet>(
    state: &State<S>,
    register: Register,
) -> Option<ValueLocation> {
    let value = Value::Entry(register);
    let holder = || {
        let mut all = std::iter::once(register)
            .chain(preserved_registers::<S>())
            .chain(S::SCRATCH.iter().copied());
        all.find(|&holder| state.get(holder) == value)
    };
    let mut slots = state.slots.iter().filter(|slot| slot.value == value);
    let in_slot = slots.find_map(|slot| match slot.base {
        _ if state.is_below_stack_pointer(slot) && holder().is_some() => None,
        Base::Cfa => Some(ValueLocation::AtCfa(slot.offset)),
        base => through_register(state, base, slot.offset),
    });
    in_slot.or_else(|| holder().map(ValueLocation::Register))
}

/// Evaluates a rule's CFA in `state`. The rule is correct if the result is the real CFA.
pub fn evaluate_cfa<S: InstructionSet>(cfa: &Cfa, state: &State<S>, pc: u64) -> Value {
    match cfa {
        Cfa::Offset(register, offset) => state.get(*register).plus(*offset),
        Cfa::Expression(expression) => evaluate(expression, state, pc).unwrap_or(Value::Unknown),
    }
}

/// Evaluates an expression with no branches.
pub fn evaluate<S: InstructionSet>(
    expression: &Expression,
    state: &State<S>,
    pc: u64,
) -> Option<Value> {
    let mut stack = Vec::new();
    for op in &expression.0 {
        let value = match *op {
            Op::Const(value) => Value::Const(value as u64),
            Op::Register(register) if register == S::PC => Value::Const(pc),
            Op::Register(register) => state.get(register),
            Op::Cfa => Value::Stack(Base::Cfa, 0),
            Op::Load(8) => state.load(stack.pop()?),
            Op::Binary(op) => match (stack.pop()?, stack.pop()?, op) {
                (Value::Const(b), Value::Const(a), _) => Value::Const(op.apply(a, b)?),
                (Value::Const(addend), value, BinaryOp::Add)
                | (value, Value::Const(addend), BinaryOp::Add) => value.plus(addend as i64),
                _ => return None,
            },
            _ => return None,
        };
        stack.push(value);
    }
    stack.pop()
}

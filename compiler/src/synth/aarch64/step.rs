//! The effect of one instruction on a [`State`].

use super::instruction::{Condition, Formula, Instruction, Operand, Operation, Transfer};
use super::{Aarch64, State};
use crate::arch::aarch64::{PC, SP, X29, X30, x};
use crate::rule::Register;
use crate::synth::analysis::instruction_set::InstructionSet;
use crate::synth::analysis::state::{Comparison, Side};
use crate::synth::analysis::value::{Base, Element, Value};

/// Where a Go function keeps its return address while it calls `morestack`.
pub const MORESTACK_LINK: Register = x(3);

#[derive(Default)]
pub struct Interpreter {
    pub is_go: bool,
}

impl Interpreter {
    pub fn step(&self, state: &mut State, instruction: &Instruction) {
        let pc = instruction.address;
        if instruction.sets_flags {
            state.comparison = None;
        }
        match instruction.operation {
            Operation::Call(_) | Operation::CallTo(_) => {
                enter_callee(state);
                if self.is_go && state.get(MORESTACK_LINK) == Value::Entry(PC) {
                    state.set(X30, Value::Entry(PC));
                    state.set(MORESTACK_LINK, Value::Unknown);
                }
            }
            Operation::SystemCall => state.system_call([x(0), x(1)]),
            Operation::Branch(_, condition) => assume(state, condition, Side::NotTaken),
            Operation::Compare(left, right) => {
                state.comparison = match right {
                    Operand::Immediate(limit) => Some(Comparison::Constant(left, limit as u64)),
                    Operand::Register { register, size: 8, shift: 0, .. } => {
                        Some(Comparison::Registers(left, register))
                    }
                    Operand::Register { .. } => None,
                };
            }
            Operation::Compute { formula, is_wide } => {
                for result in instruction.written() {
                    let value = compute(state, formula, result);
                    assign(state, pc, result, if is_wide { value } else { narrow(value) });
                }
            }
            Operation::Load(transfer) => {
                let values = [0, transfer.size.into()].map(|at| load(state, &transfer, at));
                write_back(state, pc, &transfer);
                for (register, value) in transfer.registers.into_iter().zip(values) {
                    if let Some(register) = register {
                        state.set(register, value);
                    }
                }
            }
            Operation::Store(transfer) => {
                let address = address(state, &transfer);
                for (at, register) in transfer.parts() {
                    let value = register.map_or(Value::Unknown, |register| state.get(register));
                    state.store(address.plus(at), transfer.size.into(), value);
                }
                write_back(state, pc, &transfer);
            }
            _ => instruction.written().for_each(|to| state.assign(pc, to, Value::Unknown)),
        }
        state.check_clone_result();
    }
}

/// Adds to `state` what is implied by a conditional branch being taken or not.
pub fn assume(state: &mut State, condition: Condition, side: Side) {
    let comparison = match condition {
        Condition::Zero { register, .. } => Some(Comparison::Constant(register, 0)),
        _ => state.comparison,
    };
    state.assume(comparison, condition.relation(side));
}

pub fn enter_callee(state: &mut State) {
    // Go saves the frame pointer just below the stack pointer, and its callees leave that slot
    // alone.
    let below = state.get(SP).plus(-8);
    let keeps_frame_pointer = state.load(below) == Value::Entry(X29);
    // If the only copy of the return address is in a scratch register, the code must know that its
    // callee preserves it.
    let mut scratch = Aarch64::SCRATCH.iter().copied().filter(|&register| register != X30);
    let link = scratch.find(|&register| state.get(register) == Value::Entry(PC));
    let link = link.filter(|_| !state.keeps_return_address());
    state.clobber_by_call();
    state.set(X30, Value::Link);
    if keeps_frame_pointer {
        state.store(below, 8, Value::Entry(X29));
    }
    if let Some(link) = link {
        state.set(link, Value::Entry(PC));
    }
}

fn compute(state: &State, formula: Formula, result: Register) -> Value {
    match formula {
        Formula::Address(value) | Formula::Constant(value) => Value::Const(value),
        Formula::Insert { bits, shift } => match state.get(result) {
            Value::Const(old) => Value::Const(old & !(0xffff << shift) | u64::from(bits) << shift),
            _ => Value::Unknown,
        },
        Formula::Add(left, right) => state.get(left).sum(read(state, right)),
        Formula::Subtract(left, right) => match read(state, right) {
            Value::Const(value) => state.get(left).plus((value as i64).wrapping_neg()),
            _ => Value::Unknown,
        },
        Formula::And(source, mask) => match (state.get(source), u16::try_from(mask)) {
            (Value::Const(value), _) => Value::Const(value & mask),
            (Value::AtMost(last), Ok(mask)) => Value::AtMost(last.min(mask)),
            _ => Value::Unknown,
        },
        Formula::AddVectors(source, added) => {
            let (eighths, offset) = match state.get(source) {
                Value::Stack(Base::Cfa, offset) => (added, offset),
                Value::Stack(Base::Scaled(eighths), offset) => {
                    (eighths.saturating_add(added), offset)
                }
                _ => return Value::Unknown,
            };
            Value::Stack(if eighths == 0 { Base::Cfa } else { Base::Scaled(eighths) }, offset)
        }
    }
}

/// Truncates a value to its low 32 bits.
fn narrow(value: Value) -> Value {
    match value {
        Value::Const(value) => Value::Const(value & 0xffff_ffff),
        Value::AtMost(_) => value,
        _ => Value::Unknown,
    }
}

fn read(state: &State, operand: Operand) -> Value {
    let (register, size, is_signed, shift) = match operand {
        Operand::Immediate(value) => return Value::Const(value as u64),
        Operand::Register { register, size, is_signed, shift } => {
            (register, size, is_signed, shift)
        }
    };
    let unused = 64 - 8 * u32::from(size);
    match state.get(register) {
        value if size == 8 && shift == 0 => value,
        Value::Const(value) if is_signed => {
            Value::Const((((value << unused) as i64 >> unused) as u64) << shift)
        }
        Value::Const(value) => Value::Const(value << unused >> unused << shift),
        Value::Element(element) if element.origin.is_none() && size >= element.size => {
            let is_signed = if size == element.size { is_signed } else { element.is_signed };
            Value::Element(Element { is_signed, shift, ..element })
        }
        _ => Value::Unknown,
    }
}

fn address(state: &State, transfer: &Transfer) -> Value {
    state.get(transfer.base).sum(read(state, transfer.offset))
}

fn load(state: &State, transfer: &Transfer, at: i64) -> Value {
    let &Transfer { size, is_signed, .. } = transfer;
    match (state.get(transfer.base).as_table(), transfer.offset) {
        (Value::Const(array), Operand::Register { register, shift, .. }) if 1 << shift == size => {
            let last_index = match state.get(register) {
                Value::AtMost(last) => Some(last),
                _ => None,
            };
            Value::Element(Element { array, size, last_index, origin: None, is_signed, shift: 0 })
        }
        _ if size == 8 => state.load(address(state, transfer).plus(at)),
        _ => Value::Unknown,
    }
}

fn write_back(state: &mut State, pc: u64, &Transfer { base, writeback, .. }: &Transfer) {
    if writeback != 0 {
        assign(state, pc, base, state.get(base).plus(writeback.into()));
    }
}

/// Assigns to a register. aarch64 has no red zone, so raising the stack pointer discards the slots
/// below it.
fn assign(state: &mut State, pc: u64, register: Register, value: Value) {
    if let (SP, Value::Stack(base, old), Value::Stack(new_base, new)) =
        (register, state.get(SP), value)
        && base == new_base
    {
        state.slots.retain(|slot| slot.base != base || !(old..new).contains(&slot.offset));
    }
    state.assign(pc, register, value);
}

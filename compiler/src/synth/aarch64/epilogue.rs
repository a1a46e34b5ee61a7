//! The effect of one instruction on [`SymbolicState`].

use super::instruction::{Formula, Instruction, Operand, Operation, Transfer};
use crate::expression::BinaryOp;
use crate::synth::analysis::epilogue::{SymbolicState, Term};

/// Executes one instruction symbolically. A call is assumed to preserve all registers, since the
/// code can rely only on those that its callee does preserve.
pub fn step(symbols: &mut SymbolicState, instruction: &Instruction) {
    let read = |symbols: &SymbolicState, operand| match operand {
        Operand::Immediate(value) => Some(Term::new(&[], value)),
        Operand::Register { register, size: 8, shift: 0, .. } => symbols.get(register),
        Operand::Register { .. } => None,
    };
    let binary = |left, op, right| symbols.get(left)?.combine(op, read(symbols, right)?);
    let address = |t: &Transfer, at| Some(binary(t.base, BinaryOp::Add, t.offset)?.plus(at));
    let result = match instruction.formula() {
        Some(Formula::Constant(value)) => Some(Term::new(&[], value as i64)),
        Some(Formula::Add(left, right)) => binary(left, BinaryOp::Add, right),
        Some(Formula::Subtract(left, right)) => binary(left, BinaryOp::Sub, right),
        Some(Formula::And(left, mask)) => {
            binary(left, BinaryOp::And, Operand::Immediate(mask as i64))
        }
        _ => None,
    };
    let (Operation::Load(transfer) | Operation::Store(transfer)) = instruction.operation else {
        return instruction.written().for_each(|register| symbols.set(register, result.clone()));
    };
    let parts: Vec<_> = transfer.parts().map(|(at, r)| (address(&transfer, at), r)).collect();
    let base = symbols.get(transfer.base).map(|base| base.plus(transfer.writeback.into()));
    symbols.set(transfer.base, base);
    let is_wide = transfer.size == 8;
    for (address, register) in parts {
        match (instruction.operation, address, register) {
            (Operation::Load(_), address, Some(register)) => {
                let value = address.and_then(|address| symbols.load(address));
                symbols.set(register, value.filter(|_| is_wide));
            }
            (Operation::Store(_), Some(address), register) => {
                let value = register.and_then(|register| symbols.get(register));
                symbols.store(address, value.filter(|_| is_wide));
            }
            _ => {}
        }
    }
}

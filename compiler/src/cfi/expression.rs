//! Reduces a DWARF expression to our bytecode.

use gimli::{Encoding, EndianSlice, LittleEndian, Operation, UnitOffset};

use crate::arch::Arch;
use crate::expression::{BinaryOp::*, Expression, MAX_OPS, Op};
use crate::rule::Register;

/// Converts a DWARF register number. Returns `None` if the walker doesn't track that register.
pub(super) fn readable(arch: Arch, register: gimli::Register) -> Option<Register> {
    let register = Register(register.0.try_into().ok()?);
    arch.cell(register).map(|_| register)
}

/// Translates the DWARF expression in `bytes`, and appends it to `prefix`. Returns `None` if it is
/// malformed, is too long, or uses an operator that has no meaning in CFI.
pub(super) fn translate(
    arch: Arch,
    bytes: &[u8],
    encoding: Encoding,
    prefix: &[Op],
) -> Option<Expression> {
    let mut ops = prefix.to_vec();
    // Each operator's offset in `bytes` and its index in `ops`.
    let mut starts = Vec::new();
    // Each branch's index in `ops` and its target in `bytes`.
    let mut branches = Vec::new();
    let mut rest = EndianSlice::new(bytes, LittleEndian);
    while !rest.is_empty() {
        starts.push((bytes.len() - rest.len(), ops.len()));
        let operation = Operation::parse(&mut rest, encoding).ok()?;
        if let Operation::Bra { target } | Operation::Skip { target } = operation {
            if matches!(operation, Operation::Skip { .. }) {
                ops.push(Op::Const(1));
            }
            let next = bytes.len() - rest.len();
            branches.push((ops.len(), next.checked_add_signed(target.into())?));
            ops.push(Op::Branch(0));
        } else {
            append(arch, &mut ops, operation)?;
        }
        // Leave room for the load that ends a rule of the form `*expression`.
        if ops.len().max(starts.len()) >= MAX_OPS {
            return None;
        }
    }
    starts.push((bytes.len(), ops.len()));
    for (at, target) in branches {
        let &(_, index) = starts.iter().find(|start| start.0 == target)?;
        ops[at] = Op::Branch(index as u16);
    }
    Some(Expression(ops))
}

fn append(
    arch: Arch,
    ops: &mut Vec<Op>,
    operation: Operation<EndianSlice<LittleEndian>>,
) -> Option<()> {
    use Op::{Binary, Const, Pick, Swap};
    const GENERIC: UnitOffset = UnitOffset(0);
    let same: &[Op] = match operation {
        Operation::Deref { base_type: GENERIC, size: size @ 1..=8, space: false } => {
            &[Op::Load(size)]
        }
        Operation::RegisterOffset { register, offset, base_type: GENERIC } => {
            &[Op::Register(readable(arch, register)?), Const(offset), Binary(Add)]
        }
        // `DW_OP_reg` isn't valid in CFI, but libgcc treats it as the register's value.
        Operation::Register { register } => &[Op::Register(readable(arch, register)?)],
        Operation::Address { address } => &[Op::Bias, Const(address as i64), Binary(Add)],
        Operation::UnsignedConstant { value } => &[Const(value as i64)],
        Operation::SignedConstant { value } => &[Const(value)],
        Operation::PlusConstant { value } => &[Const(value as i64), Binary(Add)],
        Operation::Drop => &[Op::Drop],
        Operation::Pick { index } => &[Pick(index)],
        Operation::Swap => &[Swap],
        Operation::Rot => &[Op::Rotate],
        // x * (sign | 1), where sign is 0 or -1.
        Operation::Abs => &[Pick(0), Const(63), Binary(Sar), Const(1), Binary(Or), Binary(Mul)],
        Operation::Neg => &[Const(-1), Binary(Mul)],
        Operation::Not => &[Const(-1), Binary(Xor)],
        Operation::And => &[Binary(And)],
        Operation::Or => &[Binary(Or)],
        Operation::Xor => &[Binary(Xor)],
        Operation::Plus => &[Binary(Add)],
        Operation::Minus => &[Binary(Sub)],
        Operation::Mul => &[Binary(Mul)],
        Operation::Div => &[Binary(Div)],
        Operation::Mod => &[Binary(Rem)],
        Operation::Shl => &[Binary(Shl)],
        Operation::Shr => &[Binary(Shr)],
        Operation::Shra => &[Binary(Sar)],
        Operation::Eq => &[Binary(Eq)],
        Operation::Ne => &[Binary(Eq), Const(1), Binary(Xor)],
        Operation::Lt => &[Binary(Lt)],
        Operation::Ge => &[Binary(Lt), Const(1), Binary(Xor)],
        Operation::Gt => &[Swap, Binary(Lt)],
        Operation::Le => &[Swap, Binary(Lt), Const(1), Binary(Xor)],
        Operation::Nop => &[],
        _ => return None,
    };
    ops.extend_from_slice(same);
    Some(())
}

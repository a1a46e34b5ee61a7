//! Decodes the integer data-processing instructions.

use super::Word;
use crate::rule::Register;
use crate::synth::aarch64::instruction::{Formula, Instruction, Operand, Operation};

const PAGE_BITS: u32 = 12;

pub fn with_immediate(word: Word) -> Instruction {
    let opcode = word.field(29, 2);
    match word.field(23, 3) {
        0b000 | 0b001 => {
            let distance = word.signed(5, 19) << 2 | i64::from(opcode);
            let shift = if word.bit(31) { PAGE_BITS } else { 0 };
            let address = (word.address >> shift).wrapping_add_signed(distance) << shift;
            let operation =
                Operation::Compute { formula: Formula::Address(address), is_wide: true };
            word.instruction(operation, [word.register(0)])
        }
        0b010 => {
            let value = word.field(10, 12) << if word.bit(22) { 12 } else { 0 };
            let operand = Operand::Immediate(value.into());
            add(word, Some(word.register_or_sp(5)), Some(operand), result_or_sp(word, word.bit(29)))
        }
        // Arithmetic on tags, and minima and maxima.
        0b011 => word.instruction(Operation::Other, [result_or_sp(word, word.bit(22))]),
        0b100 => {
            let Some(mask) = bit_mask(word) else {
                return word.instruction(Operation::Invalid, []);
            };
            let formula = match (opcode, word.register(5)) {
                (0b00 | 0b11, Some(source)) => Some(Formula::And(source, mask)),
                (0b01, None) => Some(Formula::Constant(mask)),
                _ => None,
            };
            let sets_flags = opcode == 0b11;
            Instruction { sets_flags, ..compute(word, formula, result_or_sp(word, sets_flags)) }
        }
        0b101 => {
            let (bits, shift) = (word.field(5, 16) as u16, 16 * word.field(21, 2) as u8);
            let formula = match opcode {
                0b00 => Formula::Constant(!(u64::from(bits) << shift)),
                0b10 => Formula::Constant(u64::from(bits) << shift),
                0b11 => Formula::Insert { bits, shift },
                _ => return word.instruction(Operation::Invalid, []),
            };
            compute(word, Some(formula), word.register(0))
        }
        _ => word.writes_result(true),
    }
}

pub fn with_registers(word: Word) -> Instruction {
    let operand = |size, is_signed, shift: u32| match word.register(16) {
        Some(register) => Operand::Register { register, size, is_signed, shift: shift as u8 },
        None => Operand::Immediate(0),
    };
    match (word.bit(28), word.field(21, 4)) {
        // `mov` is `orr` with the zero register.
        (false, 0b0000) if word.is(0x2a00_03e0, 0x7fe0_ffe0) => {
            let copy = |source| Formula::Add(source, Operand::Immediate(0));
            let formula = word.register(16).map_or(Formula::Constant(0), copy);
            compute(word, Some(formula), word.register(0))
        }
        (false, ..0b1000) => {
            Instruction { sets_flags: word.field(29, 2) == 0b11, ..word.writes_result(true) }
        }
        (false, _) if word.bit(21) => {
            let extended = operand(1 << word.field(13, 2), word.bit(15), word.field(10, 3));
            add(
                word,
                Some(word.register_or_sp(5)),
                Some(extended),
                result_or_sp(word, word.bit(29)),
            )
        }
        (false, _) => {
            let shifted = (word.field(22, 2) == 0).then(|| operand(8, false, word.field(10, 6)));
            add(word, word.register(5), shifted, word.register(0))
        }
        // pacia, autia, xpaci and the like change only an address's authentication code, so they
        // count as writing nothing.
        _ if word.is(0xdac1_0000, 0xffff_0000) => word.instruction(Operation::Other, []),
        // irg
        _ if word.is(0x9ac0_1000, 0xffe0_fc00) => {
            word.instruction(Operation::Other, [Some(word.register_or_sp(0))])
        }
        (true, class) => {
            // Conditional comparisons, and changes to the flags alone.
            let has_no_result = class == 0b0010 || (class == 0 && word.field(10, 6) != 0);
            Instruction { sets_flags: word.bit(29), ..word.writes_result(!has_no_result) }
        }
    }
}

/// Decodes an addition or a subtraction.
fn add(
    word: Word,
    left: Option<Register>,
    right: Option<Operand>,
    result: Option<Register>,
) -> Instruction {
    let (subtracts, sets_flags) = (word.bit(30), word.bit(29));
    let instruction = match left.zip(right) {
        Some((left, right)) if subtracts && sets_flags && result.is_none() => {
            word.instruction(Operation::Compare(left, right), [])
        }
        operands => {
            let formula = if subtracts { Formula::Subtract } else { Formula::Add };
            compute(word, operands.map(|(left, right)| formula(left, right)), result)
        }
    };
    Instruction { sets_flags, ..instruction }
}

fn compute(word: Word, formula: Option<Formula>, result: Option<Register>) -> Instruction {
    let operation = |formula| Operation::Compute { formula, is_wide: word.bit(31) };
    word.instruction(formula.map_or(Operation::Other, operation), [result])
}

/// Decodes the destination register. Register 31 is the stack pointer, unless `excludes_sp` says
/// that this form can't write it.
fn result_or_sp(word: Word, excludes_sp: bool) -> Option<Register> {
    if excludes_sp { word.register(0) } else { Some(word.register_or_sp(0)) }
}

/// Decodes the immediate of a logical instruction, which is a rotated run of ones, repeated.
fn bit_mask(word: Word) -> Option<u64> {
    let (run, rotation) = (word.field(10, 6), word.field(16, 6));
    let width = 1 << (word.field(22, 1) << 6 | !run & 0x3f).checked_ilog2()?;
    let ones = run % width + 1;
    let element = (ones < width).then(|| (1u64 << ones) - 1)?;
    let repeated = (0..64).step_by(width as usize).fold(0u64, |all, at| all | element << at);
    Some(repeated.rotate_right(rotation))
}

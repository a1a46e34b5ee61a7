//! Decodes loads and stores.

use super::Word;
use crate::arch::aarch64::SP;
use crate::rule::Register;
use crate::synth::aarch64::instruction::{Instruction, Operand, Operation, Transfer};

/// The bytes that one memory tag covers.
const GRANULE: i64 = 16;

#[derive(Clone, Copy)]
enum Mode {
    Offset(Operand),
    Before(i64),
    After(i64),
}

impl Mode {
    /// Decodes the two addressing-mode bits that all forms with an immediate share.
    fn of(bits: u32, offset: i64) -> Self {
        match bits {
            0b01 => Self::After(offset),
            0b11 => Self::Before(offset),
            _ => Self::Offset(Operand::Immediate(offset)),
        }
    }
}

pub fn load_or_store(word: Word) -> Instruction {
    let (is_vector, base) = (word.bit(26), Some(word.register_or_sp(5)));
    match (word.field(28, 2), word.bit(24)) {
        (0b00, _) if is_vector => {
            word.instruction(Operation::Other, [base.filter(|_| word.bit(23))])
        }
        (0b00, false) => exclusive(word),
        (0b00, true) => word.instruction(Operation::Invalid, []),
        (0b01, false) if !is_vector && word.field(30, 2) == 0b01 => {
            word.instruction(Operation::LoadLiteral(word.relative(5, 19)), [word.register(0)])
        }
        (0b01, false) => word.writes_result(!is_vector && word.field(30, 2) != 0b11),
        (0b01, true) if word.is(0xd920_0000, 0xff20_0000) => tags(word),
        // Copies and fills of memory.
        (0b01, true) if word.field(10, 2) == 0b01 => {
            let source = word.register(16).filter(|_| word.field(22, 2) != 0b11);
            let written = [word.register(0), word.register(5), source];
            Instruction { sets_flags: true, ..word.instruction(Operation::Other, written) }
        }
        // ldapur and stlur
        (0b01, true) if word.is(0x1900_0000, 0x3f20_0c00) => {
            word.writes_result(word.field(22, 2) != 0)
        }
        (0b01, true) => word.instruction(Operation::Invalid, []),
        (0b10, _) => pair(word),
        _ => single(word),
    }
}

/// Exclusive and ordered accesses, and compare-and-swap.
fn exclusive(word: Word) -> Instruction {
    let status = word.register(16);
    let written = match (word.bit(23), word.bit(22), word.bit(21)) {
        (false, _, true) if !word.bit(31) => {
            [status, status.map(|first| Register(first.0 + 1)).filter(|&second| second != SP)]
        }
        (true, _, true) | (false, false, _) => [status, None],
        (_, true, is_pair) => [word.register(0), word.register(10).filter(|_| is_pair)],
        (true, false, false) => [None, None],
    };
    word.instruction(Operation::Other, written)
}

/// Decodes a store of memory tags. These matter because epilogues use them to move the stack
/// pointer.
fn tags(word: Word) -> Instruction {
    match word.field(10, 2) {
        0b00 => word.writes_result(word.bit(22)),
        mode => {
            let mode = Mode::of(mode, word.signed(12, 9) * GRANULE);
            transfer(word, false, Transfer { count: 0, ..plain(word, mode) }, mode)
        }
    }
}

fn pair(word: Word) -> Instruction {
    let (opcode, is_load) = (word.field(30, 2), word.bit(22));
    let (size, scale) = match (word.bit(26), opcode) {
        (_, 0b11) => return word.instruction(Operation::Invalid, []),
        (true, _) => (4 << opcode, 4 << opcode),
        (false, 0b01) if !is_load => (8, GRANULE),
        (false, 0b10) => (8, 8),
        (false, _) => (4, 4),
    };
    let mode = Mode::of(word.field(23, 2), word.signed(15, 7) * scale);
    let registers = [0, 10].map(|at| word.register(at).filter(|_| !word.bit(26)));
    transfer(word, is_load, Transfer { registers, count: 2, size, ..plain(word, mode) }, mode)
}

fn single(word: Word) -> Instruction {
    let (is_vector, opcode) = (word.bit(26), word.field(22, 2));
    let scale = word.field(30, 2) | if is_vector { (opcode & 2) << 1 } else { 0 };
    let mode = match (word.bit(24), word.bit(21), word.field(10, 2)) {
        (true, ..) => Mode::Offset(Operand::Immediate((word.field(10, 12) << scale).into())),
        (_, false, mode) => Mode::of(mode, word.signed(12, 9)),
        (_, true, 0b10) => {
            Mode::Offset(word.register(16).map_or(Operand::Immediate(0), |register| {
                let shift = if word.bit(12) { scale as u8 } else { 0 };
                let size = if word.bit(13) { 8 } else { 4 };
                Operand::Register { register, size, is_signed: word.bit(15), shift }
            }))
        }
        // Atomic operations, and loads through a signed pointer.
        (_, true, mode) => {
            let base = (mode == 0b11).then(|| word.register_or_sp(5));
            return word.instruction(Operation::Other, [word.register(0), base]);
        }
    };
    let is_prefetch = !is_vector && scale == 3 && opcode >= 2;
    if is_prefetch {
        return word.instruction(Operation::Other, []);
    }
    let is_load = if is_vector { opcode & 1 == 1 } else { opcode != 0 };
    let registers = [word.register(0).filter(|_| !is_vector), None];
    let (size, is_signed) = (1 << scale, opcode >= 2);
    transfer(word, is_load, Transfer { registers, size, is_signed, ..plain(word, mode) }, mode)
}

/// Returns a transfer with only its addressing filled in.
fn plain(word: Word, mode: Mode) -> Transfer {
    let (offset, writeback) = match mode {
        Mode::Offset(offset) => (offset, 0),
        Mode::Before(offset) => (Operand::Immediate(offset), offset as i16),
        Mode::After(offset) => (Operand::Immediate(0), offset as i16),
    };
    let base = word.register_or_sp(5);
    Transfer { registers: [None; 2], count: 1, size: 0, is_signed: false, base, offset, writeback }
}

fn transfer(word: Word, is_load: bool, transfer: Transfer, mode: Mode) -> Instruction {
    let base = Some(transfer.base).filter(|_| !matches!(mode, Mode::Offset(_)));
    let [first, second] = transfer.registers;
    match is_load {
        true => word.instruction(Operation::Load(transfer), [base, first, second]),
        false => word.instruction(Operation::Store(transfer), [base]),
    }
}

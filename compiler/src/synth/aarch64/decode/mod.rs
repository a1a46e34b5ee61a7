//! Decodes A64, class by class as the Arm Architecture Reference Manual lists the encodings.
//!
//! For most instructions it finds only which general registers they write. It accepts many
//! unallocated encodings as instructions of their class.
//!
//! We need the written registers of every instruction, including implicit ones. Capstone reports
//! those but needs a C compiler, and the pure Rust decoders only disassemble.

mod arithmetic;
mod memory;
#[cfg(test)]
mod tests;

use std::ops::Range;

use super::instruction::{Condition, Formula, Instruction, LENGTH, Operation};
use crate::arch::aarch64::{SP, X30};
use crate::rule::Register;
use crate::synth::program::Program;

/// Decodes instructions from `address` on, until the code ends or the work budget is spent.
pub fn instructions<'a>(
    program: &'a Program<'a>,
    mut address: u64,
) -> impl Iterator<Item = Instruction> {
    let mut code: &[u8] = &[];
    std::iter::from_fn(move || {
        if code.len() < LENGTH as usize && address.is_multiple_of(LENGTH) {
            code = program.memory.code(address);
        }
        let (&word, rest) = code.split_first_chunk().filter(|_| program.spend(1))?;
        let mut instruction = decode(u32::from_le_bytes(word), address);
        // A literal in executable memory can't change, so treat the load as a constant.
        if let Operation::LoadLiteral(literal) = instruction.operation
            && let Some(&value) = program.memory.code(literal).first_chunk()
        {
            let formula = Formula::Constant(u64::from_le_bytes(value));
            instruction.operation = Operation::Compute { formula, is_wide: true };
        }
        (code, address) = (rest, address + LENGTH);
        Some(instruction)
    })
}

pub fn instruction_at(program: &Program, address: u64) -> Option<Instruction> {
    instructions(program, address).next()
}

/// Calls `visit` with each instruction in `code` whose bits under `mask` equal `pattern`, and with
/// some of the words that follow it. This is quick and caches no pages. It may visit a few
/// instructions twice.
pub fn search(
    program: &Program,
    code: &Range<u64>,
    (pattern, mask): (u32, u32),
    mut visit: impl FnMut(Instruction, &[[u8; 4]]),
) {
    program.memory.scan(code.start.next_multiple_of(LENGTH)..code.end, |start, bytes| {
        let words = bytes.as_chunks().0;
        for (at, &word) in words.iter().enumerate() {
            let word = u32::from_le_bytes(word);
            if word & mask == pattern {
                visit(decode(word, start + at as u64 * LENGTH), &words[at + 1..]);
            }
        }
    });
}

pub fn decode(bits: u32, address: u64) -> Instruction {
    let word = Word { bits, address };
    match word.field(25, 4) {
        0b0000 if bits >> 16 == 0 => word.instruction(Operation::Trap, []),
        // The Scalable Matrix Extension.
        0b0000 if word.bit(31) => word.instruction(Operation::Other, []),
        0b0000 | 0b0001 | 0b0011 => word.instruction(Operation::Invalid, []),
        0b0010 => scalable(word),
        0b1000 | 0b1001 => arithmetic::with_immediate(word),
        0b1010 | 0b1011 => control(word),
        0b0101 | 0b1101 => arithmetic::with_registers(word),
        0b0111 | 0b1111 => floating(word),
        _ => memory::load_or_store(word),
    }
}

#[derive(Clone, Copy)]
struct Word {
    bits: u32,
    address: u64,
}

impl Word {
    fn field(self, lowest: u32, width: u32) -> u32 {
        self.bits >> lowest & ((1 << width) - 1)
    }

    fn signed(self, lowest: u32, width: u32) -> i64 {
        i64::from(self.field(lowest, width)) << (64 - width) >> (64 - width)
    }

    fn bit(self, at: u32) -> bool {
        self.field(at, 1) == 1
    }

    fn is(self, pattern: u32, mask: u32) -> bool {
        self.bits & mask == pattern
    }

    /// Decodes a register field in which 31 is the zero register.
    fn register(self, lowest: u32) -> Option<Register> {
        Some(self.register_or_sp(lowest)).filter(|&register| register != SP)
    }

    fn register_or_sp(self, lowest: u32) -> Register {
        Register(self.field(lowest, 5) as u8)
    }

    /// Decodes a pc-relative field, counted in instructions, to an address.
    fn relative(self, lowest: u32, width: u32) -> u64 {
        self.address.wrapping_add_signed(self.signed(lowest, width) * LENGTH as i64)
    }

    fn instruction<const N: usize>(
        self,
        operation: Operation,
        written: [Option<Register>; N],
    ) -> Instruction {
        let writes = written.iter().flatten().fold(0, |set, register| set | 1 << register.0);
        Instruction { address: self.address, operation, writes, sets_flags: false }
    }

    /// Returns an [`Operation::Other`] that writes the register in bits 0 to 4 if `has_result` is
    /// set.
    fn writes_result(self, has_result: bool) -> Instruction {
        self.instruction(Operation::Other, [self.register(0).filter(|_| has_result)])
    }
}

fn control(word: Word) -> Instruction {
    let operation = match (word.field(29, 3), word.field(24, 2)) {
        (0b000, _) => Operation::Jump(word.relative(0, 26)),
        (0b100, _) => return word.instruction(Operation::Call(word.relative(0, 26)), [Some(X30)]),
        (0b001 | 0b101, 0b00 | 0b01) => {
            let test = |register| Condition::Zero { register, if_zero: !word.bit(24) };
            Operation::Branch(word.relative(5, 19), word.register(0).map_or(Condition::Other, test))
        }
        (0b001 | 0b101, _) => Operation::Branch(word.relative(5, 14), Condition::Other),
        (0b010, 0b00) => match word.field(0, 4) as u8 {
            0b1110.. => Operation::Jump(word.relative(5, 19)),
            code => Operation::Branch(word.relative(5, 19), Condition::Flags(code)),
        },
        _ if word.is(0xd400_0001, 0xffe0_001f) => Operation::SystemCall,
        // brk and hlt
        _ if word.is(0xd420_0000, 0xffe0_001f) || word.is(0xd440_0000, 0xffe0_001f) => {
            Operation::Trap
        }
        _ if word.is(0xd503_201f, 0xffff_f01f) => match word.field(5, 7) {
            0 => Operation::Nop,
            25 | 27 | 34 => Operation::LandingPad,
            // The other hints include pointer authentication, which doesn't change the address in
            // x30.
            _ => Operation::Other,
        },
        _ if word.is(0xd500_0000, 0xffc0_0000) => {
            return Instruction { sets_flags: true, ..word.writes_result(word.bit(21)) };
        }
        // Bit 24 and bits 10 and 11 ask for authentication.
        _ if word.is(0xd61f_0000, 0xfe9f_f000) => match word.field(21, 2) {
            0 => Operation::JumpTo(word.register_or_sp(5)),
            1 => return word.instruction(Operation::CallTo(word.register_or_sp(5)), [Some(X30)]),
            2 => Operation::Return(word.register(5).unwrap_or(X30)),
            _ => Operation::Invalid,
        },
        _ => Operation::Invalid,
    };
    word.instruction(operation, [])
}

/// Floating point and Advanced SIMD.
fn floating(word: Word) -> Instruction {
    // Negative numbers in a literal pool look like this class, so reject its unallocated encodings.
    if word.bit(31) && !matches!(word.field(28, 3), 0b001 | 0b100) {
        return word.instruction(Operation::Invalid, []);
    }
    let opcode = word.field(16, 3);
    let to_integer = word.is(0x1e20_0000, 0x7f20_fc00) && !matches!(opcode, 2 | 3 | 7);
    let to_fixed_point = word.is(0x1e00_0000, 0x7f20_0000) && opcode < 2;
    let from_lane = word.is(0x0e00_2c00, 0xbfe0_ec00);
    // fcmp, fccmp and fjcvtzs
    let sets_flags = word.is(0x1e20_2000, 0xff20_3c00)
        || word.is(0x1e20_0400, 0xff20_0c00)
        || word.is(0x1e7e_0000, 0xffff_fc00);
    Instruction { sets_flags, ..word.writes_result(to_integer || to_fixed_point || from_lane) }
}

/// The Scalable Vector Extension.
fn scalable(word: Word) -> Instruction {
    /// The patterns and masks of the instructions whose result is a general register.
    const SCALAR_RESULTS: [(u32, u32); 8] = [
        (0x04bf_5000, 0xffff_f000), // rdvl
        (0x0420_e000, 0xff20_f800), // cntb, incb, decb and their kin
        (0x0420_f000, 0xff20_f000), // sqincb and its kin
        (0x2520_8000, 0xff38_c000), // cntp
        (0x252c_8800, 0xff3e_fe00), // incp and decp
        (0x2528_8800, 0xff3c_fa00), // sqincp and its kin
        (0x0520_a000, 0xff3e_e000), // lasta and lastb
        (0x0530_a000, 0xff3e_e000), // clasta and clastb
    ];
    if word.is(0x0420_5000, 0xffa0_f000) {
        let eighths = word.signed(5, 6) as i32 * if word.bit(22) { 1 } else { 8 };
        // The streaming-mode forms use a different vector length.
        let operation = match word.bit(11) {
            true => Operation::Other,
            false => Operation::Compute {
                formula: Formula::AddVectors(word.register_or_sp(16), eighths),
                is_wide: true,
            },
        };
        return word.instruction(operation, [Some(word.register_or_sp(0))]);
    }
    let is_scalar = SCALAR_RESULTS.iter().any(|&(pattern, mask)| word.is(pattern, mask));
    Instruction { sets_flags: true, ..word.writes_result(is_scalar) }
}

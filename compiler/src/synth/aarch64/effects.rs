//! How much of each register an instruction reads and writes.

use super::Aarch64;
use super::instruction::{Formula, Instruction, Operand, Operation, Transfer};
use crate::arch::aarch64::{SP, x};
use crate::rule::Register;
use crate::synth::calls::widths::{Effect, Effects, Read, Write};
use crate::synth::program::Program;

/// The lowest bit of each register field.
const RT: u32 = 0;
const RN: u32 = 5;
const RA: u32 = 10;
const RM: u32 = 16;

impl Effects for Aarch64 {
    fn effect(program: &Program, instruction: &Instruction) -> Effect {
        let word = program.memory.data(instruction.address).map_or(0, u32::from_le_bytes);
        let in_fields = |fields: Vec<(u32, Read)>| {
            fields
                .into_iter()
                .map(|(low, read)| (Register((word >> low & 31) as u8), read))
                .collect()
        };
        let (reads, write) = match (instruction.operation, instruction.copies()) {
            (_, Some(source)) => (Vec::new(), Write::Copy(source)),
            (Operation::Compute { formula: Formula::Constant(..0x8000_0000), .. }, _) => {
                (Vec::new(), Write::Small)
            }
            (Operation::Load(transfer), _) => (address(transfer), loaded(transfer)),
            (Operation::Store(transfer), _) => {
                let read = if transfer.size == 8 { Read::Passed } else { Read::Half };
                let stored = transfer.registers.into_iter().flatten().map(|stored| (stored, read));
                (stored.chain(address(transfer)).collect(), Write::Whole)
            }
            (
                Operation::Nop | Operation::LandingPad | Operation::Jump(_) | Operation::Call(_),
                _,
            ) => (Vec::new(), Write::Other),
            (Operation::Return(_), _) => (Vec::new(), Write::Other),
            _ => match operands(word) {
                Some(fields) if word >> 31 == 1 => (in_fields(fields), Write::Whole),
                Some(fields) => (in_fields(fields), Write::Other),
                // An unknown instruction may read any register that it names.
                None => {
                    (in_fields([RT, RN, RA, RM].map(|f| (f, Read::Passed)).into()), Write::Other)
                }
            },
        };
        Effect { reads, writes: instruction.written().map(|register| (register, write)).collect() }
    }
}

fn address(transfer: Transfer) -> Vec<(Register, Read)> {
    let mut reads = vec![(transfer.base, Read::Whole)];
    if let Operand::Register { register, size, .. } = transfer.offset {
        reads.push((register, if size == 8 { Read::Whole } else { Read::Half }));
    }
    reads
}

fn loaded(transfer: Transfer) -> Write {
    match transfer.size {
        // A load from the stack proves nothing: a narrower value may have been spilled as a whole
        // register.
        8 if transfer.base != SP && transfer.base != x(29) => Write::Whole,
        1 | 2 if !transfer.is_signed => Write::Small,
        _ => Write::Other,
    }
}

/// Returns the register fields that an integer operation or a conditional branch reads.
fn operands(word: u32) -> Option<Vec<(u32, Read)>> {
    let is = |pattern: u32, mask: u32| word & mask == pattern;
    let whole_if =
        |is_whole: bool| if is_whole && word >> 31 == 1 { Read::Whole } else { Read::Half };
    let read = whole_if(true);
    Some(match word {
        // adr, adrp, movz, movn, movk and b.cond
        _ if is(0x1000_0000, 0x1f00_0000) || is(0x1280_0000, 0x1f80_0000) => Vec::new(),
        _ if is(0x5400_0000, 0xff00_0000) => Vec::new(),
        // cbz, cbnz, tbz and tbnz
        _ if is(0x3400_0000, 0x7c00_0000) => vec![(RT, read)],
        // Moves of bit fields, such as sxtw, read up to the bit that they name.
        _ if is(0x1300_0000, 0x1f80_0000) => vec![(RN, whole_if(word >> 15 & 1 == 1))],
        // extr
        _ if is(0x1380_0000, 0x1f80_0000) => vec![(RN, read), (RM, read)],
        // The other operations with an immediate, those with one source, and ccmp with an
        // immediate.
        _ if is(0x1000_0000, 0x1c00_0000) => vec![(RN, read)],
        _ if is(0x5ac0_0000, 0x5fe0_0000) || is(0x1a40_0800, 0x1fe0_0800) => vec![(RN, read)],
        // An addition of an extended register.
        _ if is(0x0b20_0000, 0x1f20_0000) => vec![(RN, read), (RM, whole_if(word >> 13 & 3 == 3))],
        // madd, and the variants that multiply 32-bit values.
        _ if is(0x1b00_0000, 0x1f00_0000) => {
            let factor = whole_if(word >> 21 & 1 == 0);
            vec![(RN, factor), (RM, factor), (RA, read)]
        }
        _ if is(0x0a00_0000, 0x0e00_0000) => vec![(RN, read), (RM, read)],
        _ => return None,
    })
}

//! Recovers addresses that are built by several instructions.

use super::decode::instruction_at;
use super::instruction::{Formula, Instruction, LENGTH, Operand, Operation, Transfer};
use crate::arch::aarch64::{SP, X30, x};
use crate::rule::Register;
use crate::synth::analysis::instruction_set::Instruction as _;
use crate::synth::program::Program;

/// How many instructions to search backwards for the parts of an address.
const MAX_DISTANCE: u64 = 8;

/// Returns the instructions that fall through to `address`, nearest first.
fn before<'a>(program: &'a Program<'a>, address: u64) -> impl Iterator<Item = Instruction> {
    let at = move |distance| instruction_at(program, address.checked_sub(distance * LENGTH)?);
    (1..=MAX_DISTANCE).map_while(at).take_while(Instruction::falls_through)
}

fn last_writer(program: &Program, user: &Instruction, register: Register) -> Option<Instruction> {
    before(program, user.address).find(|instruction| instruction.writes_to(register))
}

/// Returns `register + offset`, if `adrp` set the register shortly before `user`.
fn in_page(program: &Program, user: &Instruction, register: Register, offset: i64) -> Option<u64> {
    match last_writer(program, user, register)?.formula()? {
        Formula::Address(page) => Some(page.wrapping_add_signed(offset)),
        _ => None,
    }
}

/// Returns the address that `instruction` computes, alone or after an `adrp`.
pub fn made_by(program: &Program, instruction: &Instruction) -> Option<u64> {
    match instruction.formula()? {
        Formula::Address(address) => Some(address),
        Formula::Add(page, Operand::Immediate(offset)) if page != SP => {
            in_page(program, instruction, page, offset)
        }
        _ => None,
    }
}

/// Returns the address of the literal that `instruction` loads, whatever its size and register.
pub fn literal(program: &Program, instruction: &Instruction) -> Option<u64> {
    let word = u32::from_le_bytes(program.memory.data(instruction.address)?);
    let distance = i64::from((word << 8) as i32 >> 13) * LENGTH as i64;
    (word & 0x3b00_0000 == 0x1800_0000).then(|| instruction.address.wrapping_add_signed(distance))
}

pub fn pointer_slot(program: &Program, branch: &Instruction) -> Option<u64> {
    let (Operation::JumpTo(target) | Operation::CallTo(target)) = branch.operation else {
        return None;
    };
    let load = last_writer(program, branch, target)?;
    match load.operation {
        Operation::Load(Transfer {
            count: 1, base, offset: Operand::Immediate(offset), ..
        }) => in_page(program, &load, base, offset),
        Operation::LoadLiteral(slot) => Some(slot),
        _ => None,
    }
}

/// Returns how many bytes a PLT has pushed before `jump`. The PLT header pushes x16 and x30, and
/// the TLS descriptor trampoline pushes x2 and x3.
pub fn pushed_by_plt(program: &Program, jump: &Instruction) -> i32 {
    const PUSHED: [[Option<Register>; 2]; 2] = [[Some(x(16)), Some(X30)], [Some(x(2)), Some(x(3))]];
    match last_writer(program, jump, SP).map(|push| push.operation) {
        Some(Operation::Store(push)) if PUSHED.contains(&push.registers) => {
            -i32::from(push.writeback)
        }
        _ => 0,
    }
}

//! Decodes the effect of each instruction on control flow and on the stack.

use iced_x86::{Decoder, DecoderError, DecoderOptions, FlowControl, Instruction};
use iced_x86::{Mnemonic, OpKind, Register};

use crate::code::{Effect, Step};

pub(crate) const FUNCTION_ALIGNMENT: u64 = 16;
/// `int3`
pub(crate) const FILLER: u8 = 0xcc;

/// Decodes `code`, which lies at `address`. After data, it resumes at the next aligned address.
pub(crate) fn decode(code: &[u8], address: u64) -> Vec<Step> {
    let mut decoder = Decoder::with_ip(64, code, address, DecoderOptions::NONE);
    let (mut steps, mut instruction) = (Vec::with_capacity(code.len() / 3), Instruction::new());
    let (mut offset, mut may_be_end) = (0, true);
    while offset < code.len() && decoder.set_position(offset).is_ok() {
        let address = address.wrapping_add(offset as u64);
        decoder.set_ip(address);
        decoder.decode_out(&mut instruction);
        if decoder.last_error() == DecoderError::NoMoreBytes {
            break;
        }
        let (effect, length) = match (code[offset], effect(&instruction)) {
            (0, _) if may_be_end => (Effect::Filler, 1),
            (_, Effect::Data) => (Effect::Data, FUNCTION_ALIGNMENT - address % FUNCTION_ALIGNMENT),
            (_, effect) => (effect, instruction.len() as u64),
        };
        // Zeros may pad the end of any function, even one that ends with a call.
        may_be_end = match effect {
            Effect::Nop => may_be_end,
            Effect::Call(_) => code[offset + length as usize..].starts_with(&[0, 0]),
            _ => !effect.falls_through(),
        };
        steps.push(Step { address, effect });
        offset += length as usize;
    }
    steps
}

fn effect(instruction: &Instruction) -> Effect {
    let target = instruction.near_branch_target();
    let is_direct = instruction.op0_kind() == OpKind::NearBranch64;
    match instruction.mnemonic() {
        Mnemonic::Nop => return Effect::Nop,
        Mnemonic::Int3 => return Effect::Filler,
        Mnemonic::Hlt | Mnemonic::Ud0 | Mnemonic::Ud1 | Mnemonic::Ud2 => return Effect::Trap,
        Mnemonic::Call => return Effect::Call(is_direct.then_some(target)),
        Mnemonic::Push | Mnemonic::Pushfq => return Effect::Grow(8),
        Mnemonic::Pop | Mnemonic::Popfq => return Effect::Shrink(8),
        Mnemonic::Leave => return Effect::Shrink(u32::MAX),
        // The letters `l` to `o` decode as these, so they give text away.
        Mnemonic::Insb | Mnemonic::Insd | Mnemonic::Outsb | Mnemonic::Outsd => return Effect::Data,
        Mnemonic::INVALID => return Effect::Data,
        _ => {}
    }
    match instruction.flow_control() {
        FlowControl::Return => Effect::Leave,
        FlowControl::UnconditionalBranch => Effect::Jump(target),
        FlowControl::ConditionalBranch | FlowControl::XbeginXabortXend if is_direct => {
            Effect::Branch(target)
        }
        FlowControl::IndirectBranch => {
            let is_pointer = instruction.op0_kind() == OpKind::Memory
                && instruction.memory_index() == Register::None;
            if is_pointer { Effect::Leave } else { Effect::ComputedJump }
        }
        _ if instruction.op0_register() == Register::RSP => stack_effect(instruction),
        _ => Effect::Plain,
    }
}

/// Returns the effect of an instruction whose first operand is the stack pointer.
fn stack_effect(instruction: &Instruction) -> Effect {
    let amount = instruction.try_immediate(1).map(|amount| amount as i64);
    match (instruction.mnemonic(), amount) {
        (Mnemonic::Add, Ok(amount)) => Effect::of_stack_change(amount),
        (Mnemonic::Sub, Ok(amount)) => Effect::of_stack_change(amount.wrapping_neg()),
        (Mnemonic::Lea, _) if instruction.memory_base() == Register::RSP => {
            Effect::of_stack_change(instruction.memory_displacement64() as i64)
        }
        (Mnemonic::Mov | Mnemonic::Lea, _) => Effect::Shrink(u32::MAX),
        _ => Effect::Plain,
    }
}

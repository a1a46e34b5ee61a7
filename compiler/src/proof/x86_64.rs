//! Calls and other transfers of control in x86-64 code.

use iced_x86::{Decoder, DecoderError, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

use super::instruction::{CallSite, Transfer};
use crate::synth::analysis::instruction_set::{Flow, Instruction as _};

const DIRECT_CALL: u8 = 0xe8;
/// The opcode that an indirect call shares with a few other instructions.
const GROUP_5: u8 = 0xff;

/// x86-64 can't be decoded backwards with certainty, so any reading that gives a call is accepted.
pub fn call_before(bytes: &[u8], end: u64) -> CallSite {
    let is_indirect_call = |bytes: &[u8]| {
        let instruction = Decoder::new(64, bytes, DecoderOptions::NONE).decode();
        instruction.is_call_near_indirect() && instruction.len() == bytes.len()
    };
    let mut suffixes = (0..bytes.len()).map(|start| &bytes[start..]);
    if suffixes.any(|it| {
        matches!(*it, [GROUP_5, modrm, ..] if modrm >> 3 & 7 == 2) && is_indirect_call(it)
    }) {
        return CallSite::ToAnywhere;
    }
    match *bytes {
        [.., DIRECT_CALL, a, b, c, d] => match i32::from_le_bytes([a, b, c, d]) {
            // A text relocation fills the distance in when the file is loaded.
            0 => CallSite::ToAnywhere,
            distance => {
                CallSite::To { target: end.wrapping_add_signed(distance.into()), function: 0..0 }
            }
        },
        _ => CallSite::None,
    }
}

pub fn transfers(bytes: &[u8], address: u64) -> impl Iterator<Item = Transfer> {
    let mut decoder = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE);
    // A `ret` to an address that the code itself has put on the stack is a jump, as in a retpoline.
    let mut has_written_top = false;
    std::iter::from_fn(move || {
        let instruction = decoder.decode();
        if decoder.last_error() == DecoderError::NoMoreBytes {
            return None;
        }
        let flow = instruction.flow();
        let may_go_anywhere = instruction.is_invalid() || flow == Flow::Return && has_written_top;
        has_written_top = writes_top(&instruction)
            || has_written_top && flow == Flow::Next && !moves_stack_pointer(&instruction);
        Some(Transfer::of(&instruction, may_go_anywhere))
    })
}

fn writes_top(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Push
        || instruction.op0_kind() == OpKind::Memory
            && instruction.memory_base() == Register::RSP
            && instruction.memory_displacement64() == 0
}

fn moves_stack_pointer(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Pop | Mnemonic::Leave)
        || instruction.op0_register() == Register::RSP
}

//! Calls and other transfers of control in aarch64 code.

use super::instruction::{CallSite, Transfer};
use crate::arch::aarch64::{SP, X30, x};
use crate::synth::aarch64::decode::decode;
use crate::synth::aarch64::instruction::{Instruction, LENGTH, Operation};

pub fn call_before(bytes: &[u8], end: u64) -> CallSite {
    let Some(&word) = bytes.last_chunk().filter(|_| end.is_multiple_of(LENGTH)) else {
        return CallSite::None;
    };
    match decode(u32::from_le_bytes(word), end - LENGTH).operation {
        Operation::Call(target) => CallSite::To { target, function: 0..0 },
        Operation::CallTo(_) => CallSite::ToAnywhere,
        _ => CallSite::None,
    }
}

pub fn transfers(bytes: &[u8], address: u64) -> impl Iterator<Item = Transfer> {
    let addresses = (address..).step_by(LENGTH as usize);
    bytes.as_chunks().0.iter().zip(addresses).map(|(&word, address)| {
        let instruction = decode(u32::from_le_bytes(word), address);
        Transfer::of(&instruction, may_go_anywhere(&instruction))
    })
}

/// Returns whether the instruction can't be decoded, or can make a `ret` go elsewhere than to the
/// caller.
fn may_go_anywhere(instruction: &Instruction) -> bool {
    match instruction.operation {
        Operation::Invalid => true,
        Operation::Return(register) => register != X30,
        Operation::Load(transfer) if [SP, x(29)].contains(&transfer.base) => false,
        Operation::Load(_) | Operation::LoadLiteral(_) | Operation::Compute { .. } => {
            instruction.writes_to(X30)
        }
        _ => false,
    }
}

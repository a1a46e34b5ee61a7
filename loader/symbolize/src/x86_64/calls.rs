//! Finds call instructions.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};

/// Returns the address after each call in `code`, which starts with an instruction at `address`.
pub(crate) fn return_addresses(code: &[u8], address: u64) -> Vec<u64> {
    let instructions = Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter();
    let calls = instructions.filter(|instruction| instruction.mnemonic() == Mnemonic::Call);
    calls.map(|call: Instruction| call.next_ip()).collect()
}

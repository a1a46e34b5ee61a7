//! The direct calls in x86-64 code.

use iced_x86::{Code, Decoder, DecoderOptions, Instruction};

/// Calls `visit` with the address and the target of each direct call. Data among the code yields a
/// few false calls, which only add noise to the call graph.
pub(super) fn calls(code: &[u8], address: u64, mut visit: impl FnMut(u64, u64)) {
    let mut decoder = Decoder::with_ip(64, code, address, DecoderOptions::NONE);
    let mut instruction = Instruction::default();
    while decoder.can_decode() {
        decoder.decode_out(&mut instruction);
        if instruction.code() == Code::Call_rel32_64 {
            visit(instruction.ip(), instruction.near_branch64());
        }
    }
}

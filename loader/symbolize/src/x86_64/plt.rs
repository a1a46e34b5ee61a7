//! Recognizes the PLT stubs that GNU ld, lld and mold write.

use std::ops::Range;

use crate::plt::{STUB_BYTES, StubOperand};

const ENDBR64: &[u8] = b"\xf3\x0f\x1e\xfa";
const BND_PREFIX: &[u8] = b"\xf2";

/// Finds the stubs in `code`, which lies at `address`. Each is given the usual size, so a stub of
/// eight bytes overlaps the next one, which takes precedence.
pub(crate) fn decode(code: &[u8], address: u64) -> Vec<(Range<u64>, StubOperand)> {
    let stubs = (0..code.len()).step_by(8).filter_map(|offset| {
        let start = address.wrapping_add(offset as u64);
        Some((start..start.saturating_add(STUB_BYTES), reference(&code[offset..], start)?))
    });
    stubs.collect()
}

fn reference(stub: &[u8], address: u64) -> Option<StubOperand> {
    let operand = |bytes: &[u8]| Some(i32::from_le_bytes(*bytes.first_chunk()?));
    let mut rest = stub;
    if let Some(after) = stub.strip_prefix(ENDBR64) {
        rest = match after {
            // push INDEX: the lazy half of a stub whose other half is in `.plt.sec`.
            [0x68, index @ ..] => return Some(StubOperand::Relocation(operand(index)? as u32)),
            // mov r11d, INDEX: mold puts this before the jump.
            [0x41, 0xbb, _, _, _, _, jump @ ..] => jump,
            _ => after,
        };
    }
    // jmp [rip + DISPLACEMENT]
    let rest = rest.strip_prefix(BND_PREFIX).unwrap_or(rest);
    let displacement = rest.strip_prefix(b"\xff\x25")?;
    let next = address.wrapping_add((stub.len() - displacement.len() + 4) as u64);
    let slot = next.wrapping_add_signed(operand(displacement)?.into());
    Some(StubOperand::GotSlot(slot))
}

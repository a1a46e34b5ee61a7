//! PLT stubs.

use std::ops::Range;

use crate::plt::{Reference, STUB_BYTES};

const ENDBR64: &[u8] = b"\xf3\x0f\x1e\xfa";
const BND_PREFIX: &[u8] = b"\xf2";

/// An eight-byte stub is cut short by the next.
pub(crate) fn decode(code: &[u8], address: u64) -> Vec<(Range<u64>, Reference)> {
    let stubs = (0..code.len()).step_by(8).filter_map(|offset| {
        let start = address.wrapping_add(offset as u64);
        Some((start..start.saturating_add(STUB_BYTES), reference(&code[offset..], start)?))
    });
    stubs.collect()
}

fn reference(stub: &[u8], address: u64) -> Option<Reference> {
    let operand = |bytes: &[u8]| Some(i32::from_le_bytes(*bytes.first_chunk()?));
    let mut rest = stub;
    if let Some(after) = stub.strip_prefix(ENDBR64) {
        rest = match after {
            // push INDEX: the lazy half of a stub whose other half is in `.plt.sec`.
            [0x68, index @ ..] => return Some(Reference::Relocation(operand(index)? as u32)),
            // mov r11d, INDEX: mold's stubs begin so.
            [0x41, 0xbb, _, _, _, _, jump @ ..] => jump,
            _ => after,
        };
    }
    // jmp [rip + DISPLACEMENT]
    let rest = rest.strip_prefix(BND_PREFIX).unwrap_or(rest);
    let displacement = rest.strip_prefix(b"\xff\x25")?;
    let next = address.wrapping_add((stub.len() - displacement.len() + 4) as u64);
    let slot = next.wrapping_add_signed(operand(displacement)?.into());
    Some(Reference::GotSlot(slot))
}

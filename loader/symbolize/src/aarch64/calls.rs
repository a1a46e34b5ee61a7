//! Finds call instructions.

use super::{INSTRUCTION_BYTES, instructions};

/// Returns the address after each call in `code`, which lies at `address`.
pub(crate) fn return_addresses(code: &[u8], address: u64) -> Vec<u64> {
    let is_bl = |word| word & 0xfc00_0000 == 0x9400_0000;
    // This also matches the calls that authenticate their target, such as `blraa`.
    let is_blr = |word| word & 0xfeff_f000 == 0xd63f_0000;
    let calls = instructions(code, address).filter(|&(_, word)| is_bl(word) || is_blr(word));
    calls.filter_map(|(call, _)| call.checked_add(INSTRUCTION_BYTES)).collect()
}

//! PLT stubs: `[bti c;] adrp x16, PAGE; ldr x17, [x16, OFFSET]; ...; br x17`, and then no-ops.

use std::ops::Range;

use super::{INSTRUCTION_BYTES, instructions};
use crate::plt::StubOperand;

const BTI_C: u32 = 0xd503_245f;
const BR_X17: u32 = 0xd61f_0220;
const NOP: u32 = 0xd503_201f;
/// The length of the longest stub, which has both a BTI landing pad and pointer authentication.
const MAX_INSTRUCTIONS: usize = 6;

pub(crate) fn decode(code: &[u8], address: u64) -> Vec<(Range<u64>, StubOperand)> {
    let (addresses, words): (Vec<u64>, Vec<u32>) = instructions(code, address).unzip();
    let stub = |at: usize| {
        let page = page_in_x16(words[at], addresses[at])?;
        let offset = load_of_x17(*words.get(at + 1)?)?;
        let first = at - usize::from(words[..at].last() == Some(&BTI_C));
        let words = &words[first..words.len().min(first + MAX_INSTRUCTIONS)];
        let length = words.iter().position(|&word| word == BR_X17)? + 1;
        let length = length + words[length..].iter().take_while(|&&word| word == NOP).count();
        let end = addresses[first].checked_add(length as u64 * INSTRUCTION_BYTES)?;
        Some((addresses[first]..end, StubOperand::GotSlot(page.wrapping_add(offset))))
    };
    (0..words.len()).filter_map(stub).collect()
}

/// Decodes `adrp x16, PAGE` at `address`, and returns the page.
fn page_in_x16(word: u32, address: u64) -> Option<u64> {
    let pages = (word as i32) << 8 >> 13 << 2 | (word >> 29 & 3) as i32;
    let page = (address >> 12).wrapping_add_signed(pages.into()) << 12;
    (word & 0x9f00_001f == 0x9000_0010).then_some(page)
}

/// Decodes `ldr x17, [x16, OFFSET]`, and returns the offset.
fn load_of_x17(word: u32) -> Option<u64> {
    (word & 0xffc0_03ff == 0xf940_0211).then_some(8 * u64::from(word >> 10 & 0xfff))
}

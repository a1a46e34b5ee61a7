//! Decodes the effect of each instruction on control flow and on the stack.

use super::{INSTRUCTION_BYTES, instructions};
use crate::code::{Effect, Step};

/// clang aligns a function no more than any other instruction.
pub(crate) const FUNCTION_ALIGNMENT: u64 = INSTRUCTION_BYTES;

/// Decodes `code`, which lies at `address`.
pub(crate) fn decode(code: &[u8], address: u64) -> Vec<Step> {
    let step = |(address, word)| Step { address, effect: effect(address, word) };
    instructions(code, address).map(step).collect()
}

fn effect(address: u64, word: u32) -> Effect {
    let is = |mask: u32, value: u32| word & mask == value;
    let signed = |low: u32, bits: u32| i64::from((word << (32 - low - bits)) as i32 >> (32 - bits));
    let target = |low, bits| address.wrapping_add_signed(4 * signed(low, bits));
    let is_vector = is(1 << 26, 1 << 26);
    match word {
        0xd503_201f => Effect::Nop,
        // GNU ld fills with zeros, and lld with the second word.
        0 | 0xd4d4_d4d4 => Effect::Filler,
        // `b` and `bl`.
        _ if is(0xfc00_0000, 0x1400_0000) => Effect::Jump(target(0, 26)),
        _ if is(0xfc00_0000, 0x9400_0000) => Effect::Call(Some(target(0, 26))),
        // `b.cond`, `cbz` and `cbnz`; then `tbz` and `tbnz`.
        _ if is(0xff00_0000, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) => {
            Effect::Branch(target(5, 19))
        }
        _ if is(0x7e00_0000, 0x3600_0000) => Effect::Branch(target(5, 14)),
        // `blr`, `br` and `ret`, each with its forms that authenticate the target.
        _ if is(0xfeff_f000, 0xd63f_0000) => Effect::Call(None),
        _ if is(0xfeff_f000, 0xd61f_0000) => Effect::ComputedJump,
        _ if is(0xffff_f000, 0xd65f_0000) => Effect::Leave,
        // `brk`.
        _ if is(0xffe0_001f, 0xd420_0000) => Effect::Trap,
        // `add sp, sp, #n` and `sub sp, sp, #n`.
        _ if is(0xbf80_03ff, 0x9100_03ff) => {
            let amount = i64::from(word >> 10 & 0xfff) << (12 * (word >> 22 & 1));
            Effect::of_stack_change(if is(1 << 30, 0) { amount } else { -amount })
        }
        // `stp` and `ldp` that write back to `sp`.
        _ if is(0x3a80_03e0, 0x2880_03e0) => {
            let scale = if is_vector { word >> 30 } else { word >> 31 };
            Effect::of_stack_change(signed(15, 7) << (2 + scale))
        }
        // `str` and `ldr` that write back to `sp`.
        _ if is(0x3b20_07e0, 0x3800_07e0) => Effect::of_stack_change(signed(12, 9)),
        // These groups of encodings are reserved or unallocated.
        _ if is(0x9e00_0000, 0) || is(0x1a00_0000, 0x0200_0000) => Effect::Data,
        _ => Effect::Plain,
    }
}

//! Bits 4 to 31 of a simple rule on x86-64. The return address is at `cfa - 8`.
//!
//! A register's field is 0 if it is unchanged, and `n` if it is saved at `cfa - 8 * n`.

use super::{RuleWord, SavedLocation};
use crate::arch::x86_64::{CALLEE_SAVED, RBP};
use crate::rule::{Frame, Register, RegisterRule};

/// The frame pointer's field. It is wider than the others, and has no value for "lost".
pub const FP_SHIFT: u32 = 4;
pub const FP_MASK: u64 = 0xff;
/// The other callee-saved registers, and the shifts of their fields.
pub const SAVED: [(Register, u32); 5] = {
    let [_, a, b, c, d, e] = CALLEE_SAVED;
    [(a, 12), (b, 16), (c, 20), (d, 24), (e, 28)]
};
pub const SAVED_MASK: u64 = 0xf;
/// This value in one of those fields means that the register is lost.
pub const SAVED_LOST: u64 = 0xf;

#[inline]
pub(super) fn fp_depth(word: RuleWord) -> Option<u64> {
    Some(8 * (word.0 >> FP_SHIFT & FP_MASK)).filter(|&depth| depth != 0)
}

#[inline]
pub(super) fn saved(word: RuleWord, index: usize) -> SavedLocation {
    match word.0 >> SAVED[index].1 & SAVED_MASK {
        0 => SavedLocation::Unchanged,
        SAVED_LOST => SavedLocation::Lost,
        field => SavedLocation::Below(8 * field),
    }
}

/// Encodes in `word` where `frame` saves its registers. Returns `None` if they don't fit.
pub(super) fn pack(mut word: RuleWord, frame: &Frame) -> Option<RuleWord> {
    if frame.return_address != RegisterRule::AtCfa(-8) {
        return None;
    }
    for (register, rule) in &frame.registers {
        let field = |most: u64| match *rule {
            RegisterRule::AtCfa(offset @ ..0) if offset % 8 == 0 => {
                Some(offset.unsigned_abs() / 8).filter(|&field| field <= most)
            }
            _ => None,
        };
        word.0 |= match SAVED.iter().find(|saved| saved.0 == *register) {
            Some((_, shift)) if *rule == RegisterRule::Undefined => SAVED_LOST << shift,
            Some((_, shift)) => field(SAVED_LOST - 1)? << shift,
            None if *register == RBP => field(FP_MASK)? << FP_SHIFT,
            None => return None,
        };
    }
    Some(word)
}

//! Bits 4 to 31 of a simple rule on aarch64.
//!
//! Registers are saved together, anywhere in the frame, so all are placed by one word of it, the
//! *anchor*. That is where the return address is, unless it is still in x30.
//!
//! ```text
//! anchor = FROM_CFA ? cfa - 8 * ANCHOR : cfa - operand + 8 * ANCHOR
//! x29    = *(anchor - 8 * FP), or unchanged if FP is 0
//! x19+i  = *(anchor + 8 * (FIRST - FIRST_BIAS + n)), if bit i of SAVED is set
//! ```
//!
//! With `rank` the number of lower bits set in `SAVED`, [`order`] says what `n` is.

use super::{Bits, RuleWord, SavedLocation};
use crate::arch::Arch;
use crate::arch::aarch64::{X29, X30};
use crate::rule::{Frame, Register, RegisterRule};

pub const IN_LINK: Bits = Bits { shift: 4, mask: 1 };
pub const FP: Bits = Bits { shift: 5, mask: 3 };
pub const FROM_CFA: Bits = Bits { shift: 7, mask: 1 };
pub const ANCHOR: Bits = Bits { shift: 8, mask: 0x7f };
pub const SAVED: Bits = Bits { shift: 15, mask: 0x3ff };
pub const ORDER: Bits = Bits { shift: 25, mask: 3 };
pub const FIRST: Bits = Bits { shift: 27, mask: 0x1f };
pub const FIRST_BIAS: u64 = 16;

/// The values of [`ORDER`].
pub mod order {
    /// `n = rank`, which is how gcc saves registers.
    pub const UP: u64 = 0;
    /// `n = i`, where gcc has reserved slots for registers that it saves later.
    pub const UP_SPACED: u64 = 1;
    /// `n = -rank`, which is how LLVM saves registers.
    pub const DOWN: u64 = 2;
    /// Like `DOWN`, but `n` is one less for the last register, which has no partner and is aligned
    /// to 16 bytes.
    pub const DOWN_PADDED: u64 = 3;
}

#[inline]
fn anchor_depth(word: RuleWord) -> u64 {
    match FROM_CFA.of(word.0) {
        0 => word.operand().wrapping_sub(8 * ANCHOR.of(word.0)),
        _ => 8 * ANCHOR.of(word.0),
    }
}

#[inline]
pub(super) fn return_depth(word: RuleWord) -> Option<u64> {
    (IN_LINK.of(word.0) == 0).then(|| anchor_depth(word))
}

#[inline]
pub(super) fn fp_depth(word: RuleWord) -> Option<u64> {
    (FP.of(word.0) != 0).then(|| anchor_depth(word).wrapping_add(8 * FP.of(word.0)))
}

pub(super) fn saved(word: RuleWord, index: usize) -> SavedLocation {
    let set = SAVED.of(word.0);
    if set >> index & 1 == 0 {
        return SavedLocation::Unchanged;
    }
    let rank = i64::from((set & ((1 << index) - 1)).count_ones());
    let n = match ORDER.of(word.0) {
        order::UP => rank,
        order::UP_SPACED => index as i64,
        order::DOWN => -rank,
        _ => -rank - i64::from(set >> index == 1),
    };
    let above = FIRST.of(word.0) as i64 - FIRST_BIAS as i64 + n;
    SavedLocation::Below(anchor_depth(word).wrapping_add_signed(-8 * above))
}

/// Encodes in `word` where `frame` saves its registers. Returns `None` if they don't fit.
pub(super) fn pack(mut word: RuleWord, frame: &Frame) -> Option<RuleWord> {
    let depth = |rule: &RegisterRule| match *rule {
        RegisterRule::AtCfa(offset @ ..0) if offset % 8 == 0 => {
            u32::try_from(-(offset as i128)).ok()
        }
        _ => None,
    };
    let others = &Arch::Aarch64.callee_saved()[1..];
    let index = |register: Register| others.iter().position(|&other| other == register);
    let (mut fp, mut places) = (None, Vec::new());
    for (register, rule) in &frame.registers {
        match (*register, u64::from(depth(rule)?)) {
            (X29, depth) => fp = Some(depth),
            (other, depth) => places.push((index(other)?, depth)),
        }
    }
    let anchor = if frame.return_address == RegisterRule::Register(X30) {
        word.0 |= IN_LINK.holding(1)?;
        let first = places.first().map(|place| place.1);
        fp.map(|depth| depth - 8).or(first).unwrap_or(word.operand())
    } else {
        depth(&frame.return_address)?.into()
    };
    let above_base = word.operand().checked_sub(anchor).filter(|bytes| bytes % 8 == 0);
    word.0 |= match above_base.and_then(|bytes| ANCHOR.holding(bytes / 8)) {
        Some(bits) => bits,
        None => FROM_CFA.holding(1)? | ANCHOR.holding(anchor / 8)?,
    };
    if let Some(depth) = fp {
        word.0 |= FP.holding(depth.checked_sub(anchor).filter(|&bytes| bytes != 0)? / 8)?;
    }
    if places.is_empty() {
        return Some(word);
    }
    word.0 |= SAVED.holding(places.iter().map(|place| 1 << place.0).sum())?;
    let choices = (0..=ORDER.mask).flat_map(|order| {
        (0..=FIRST.mask).map(move |first| order << ORDER.shift | first << FIRST.shift)
    });
    choices.map(|bits| RuleWord(word.0 | bits)).find(|&word| {
        places.iter().all(|&(index, depth)| saved(word, index) == SavedLocation::Below(depth))
    })
}

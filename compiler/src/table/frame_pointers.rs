//! A bitmap of the code whose rule is the plain frame pointer's.
//!
//! A look-up in the table is a chain of loads, and the next frame must wait for it. A test of this
//! bitmap is one load, and the processor predicts its result, so the misses of many frames overlap.

use super::Table;
use super::layout::{FRAME_POINTER_GRANULE_SHIFT, RuleKind, RuleWord};
use crate::Arch;

/// A table gets a bitmap if the rule is among this many of its commonest.
const COMMON_RULES: usize = 4;
/// A larger span gets none.
const MAX_BYTES: u64 = 128 << 20;

impl Table {
    /// Returns the address at which the bitmap starts, and its words. A bit is set if every address in
    /// its granule has `cfa = fp + 16`, with the caller's fp at `fp`. Returns `None` unless the binary
    /// keeps frame pointers.
    #[doc(hidden)]
    pub fn frame_pointer_bitmap(&self) -> Option<(u64, Vec<u64>)> {
        let is_plain = |word: &RuleWord| {
            (word.kind(), word.operand(), word.fp_depth(self.arch)) == (RuleKind::Fp, 16, Some(16))
        };
        let [span] = self.spans() else { return None };
        let is_worth_it = self.arch == Arch::X86_64
            && span.len <= MAX_BYTES
            && !self.has_pending_rules()
            && self.words().iter().skip(1).take(COMMON_RULES).any(is_plain);
        let granules = (span.len >> FRAME_POINTER_GRANULE_SHIFT) as usize;
        let mut words = is_worth_it.then(|| vec![0u64; granules.div_ceil(64)])?;
        let mut set = |start: u64, end: u64| {
            let mut granule = (start - span.start).div_ceil(1 << FRAME_POINTER_GRANULE_SHIFT);
            let end = (end - span.start) >> FRAME_POINTER_GRANULE_SHIFT;
            while granule < end {
                let count = (end - granule).min(64 - granule % 64);
                words[granule as usize / 64] |= u64::MAX >> (64 - count) << (granule % 64);
                granule += count;
            }
        };
        // Neighbouring rows may differ only in the other registers that they save.
        let mut run = span.start..span.start;
        for (row, _) in self.ranges().filter(|(_, rule)| is_plain(&self.words()[*rule as usize])) {
            if row.start != run.end {
                set(run.start, run.end);
                run.start = row.start;
            }
            run.end = row.end;
        }
        set(run.start, run.end);
        Some((span.start, words))
    }
}

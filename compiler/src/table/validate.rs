//! Validates an untrusted table, so that no lookup in it can read another table's bytes.

use super::layout::*;
use super::{Table, rule_number};

impl Table {
    pub(super) fn validate(&self) -> Option<()> {
        let (header, words, slots) = (self.header(), self.words(), self.slots());
        require(self.spans().len() == header.spans as usize)?;
        require(header.slots.is_multiple_of(8) && slots.first()?.code == 0)?;
        let (&gap, rules) = words.split_first()?;
        require(gap == RuleWord::NO_CFI && rules.len() >= usize::from(is_packed(self.arch)))?;
        let mut next_record = 0;
        for &word in rules {
            require(word.kind() as u64 == word.0 & KIND_MASK && word.kind() != RuleKind::Pending)?;
            // Records must not overlap, or many words could share one long record and make
            // validation slow.
            if word.kind() == RuleKind::Extended {
                require(word.operand() >= next_record)?;
                next_record = word.operand() + size_of_val(self.record(word)?.1) as u64;
            }
            self.decode(word)?;
        }

        let shift = self.arch.instruction_shift();
        let mut next_address = 0;
        let mut next_slot = 1;
        let mut next_index = 0;
        for span in self.spans() {
            require(span.start >= next_address && span.blocks as u64 >= next_index)?;
            require((span.start | span.len).is_multiple_of(1 << (BLOCK_SHIFT + shift)))?;
            next_address = span.start.checked_add(span.len)?;
            next_index = u64::from(span.blocks) + 2 * (span.len >> (BLOCK_SHIFT + shift));
            for x in (0..span.len >> shift).step_by(1 << BLOCK_SHIFT) {
                let block = self.block(span, x)?;
                require(block.start == next_slot)?;
                next_slot = block.end;
                validate_block(slots.get(block)?, words.len())?;
            }
            require(rule_number(slots.get(..next_slot)?)? == 0)?;
        }
        require(next_slot == slots.len())
    }
}

fn validate_block(mut slots: &[RowSlot], rules: usize) -> Option<()> {
    let mut above = u16::MAX;
    while let Some(last) = slots.last() {
        let len = match last.code {
            ..SHORT_ESCAPE => 1,
            LONG_ESCAPE => 4,
            _ => 2,
        };
        let (rest, row) = slots.split_at(slots.len().checked_sub(len)?);
        require(u16::from(last.offset) < above && row.iter().all(|s| s.offset == last.offset))?;
        require((rule_number(row)? as usize) < rules)?;
        above = last.offset.into();
        slots = rest;
    }
    Some(())
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

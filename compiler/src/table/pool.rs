//! The rule words as a table stores them. `layout` describes both forms.

use foldhash::HashMap;
use zerocopy::IntoBytes;

use super::Table;
use super::layout::*;
use crate::arch::Arch;

/// Encodes the rule words. Returns the bytes, and the offset in them for [`TableHeader::rules`].
/// Neither the length nor the offset depends on where records are placed.
pub(super) fn pack(arch: Arch, words: &[RuleWord]) -> (Vec<u8>, usize) {
    if !is_packed(arch) {
        return (words.as_bytes().to_vec(), 0);
    }
    let (mut entries, mut bases, mut shared) = (Vec::new(), Vec::new(), HashMap::default());
    for word in words {
        let (mut base, mut entry) = (word.0, 0);
        for (in_entry, in_word) in ENTRY_FIELDS {
            base &= !(in_word.mask << in_word.shift);
            entry |= in_word.of(word.0) << in_entry.shift;
        }
        let next = bases.len() as u64;
        let can_share = next <= ENTRY_BASE.mask || shared.contains_key(&base);
        entries.push(if can_share && word.kind() != RuleKind::Extended {
            let index = *shared.entry(base).or_insert(next);
            bases.extend((index == next).then_some(base));
            entry | index << ENTRY_BASE.shift
        } else {
            bases.push(word.0);
            next | ENTRY_IS_WHOLE
        } as u32);
    }
    bases.reverse();
    entries.resize(entries.len().next_multiple_of(2), 0);
    ([bases.as_bytes(), entries.as_bytes()].concat(), bases.as_bytes().len())
}

impl Table {
    pub(super) fn unpack_words(&self) -> Option<Box<[RuleWord]>> {
        let (start, count) = (self.header.rules as usize, self.header.rule_count as usize);
        if !is_packed(self.arch) {
            return self.array(start, count).map(Box::from);
        }
        let base = |index: u64| {
            self.array::<u64>(start.checked_sub(8 * (index as usize + 1))?, 1)?.first().copied()
        };
        let word = |entry: u64| {
            if entry & ENTRY_IS_WHOLE != 0 {
                return base(entry - ENTRY_IS_WHOLE);
            }
            let fields =
                ENTRY_FIELDS.map(|(in_entry, in_word)| in_entry.of(entry) << in_word.shift);
            Some(fields.into_iter().fold(base(ENTRY_BASE.of(entry))?, |word, field| word | field))
        };
        self.array::<u32>(start, count)?.iter().map(|&e| word(e.into()).map(RuleWord)).collect()
    }
}

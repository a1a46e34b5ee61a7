//! The compact table: from an ELF address to its rule.

mod build;
mod decode;
mod encode;
mod frame_pointers;
#[doc(hidden)]
pub mod layout;
mod listing;
mod pool;
mod shape;
mod validate;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::expression::Expression;
use crate::rows::Rows;
use crate::rule::{Rule, Source};
use crate::{Arch, Error};
pub use frame_pointers::ChainMap;
use layout::*;

/// The unwind table of one binary: the bytes that the kernel holds for it.
#[derive(Clone)]
pub struct Table {
    /// The table's bytes, stored as `u64` for alignment.
    blob: Box<[u64]>,
    header: TableHeader,
    arch: Arch,
    words: Box<[RuleWord]>,
    has_pending_rules: bool,
    /// A unique id, which keys a walker's cache. That cache may outlive the table.
    id: u64,
}

impl Table {
    /// Loads the output of [`Table::as_bytes`], and validates everything that a walker relies on.
    #[doc(hidden)]
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let table = Self::from_trusted(bytes)?;
        table.validate().ok_or(Error::Corrupt("unwind table"))?;
        Ok(table)
    }

    fn from_trusted(bytes: &[u8]) -> Result<Self, Error> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let header = TableHeader::read_from_prefix(bytes).ok().map(|(header, _)| header);
        let header = header
            .filter(|header| header.version == VERSION)
            .filter(|_| bytes.len().is_multiple_of(8) && bytes.len() as u64 <= MAX_TABLE_BYTES)
            .ok_or(Error::Corrupt("unwind table"))?;
        let mut blob = vec![0u64; bytes.len() / 8].into_boxed_slice();
        blob.as_mut_bytes().copy_from_slice(bytes);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let arch =
            *Arch::ALL.get(usize::from(header.arch)).ok_or(Error::Corrupt("unwind table"))?;
        let table =
            Self { blob, header, arch, words: Box::default(), has_pending_rules: false, id };
        let words: Box<[RuleWord]> = table.unpack_words().ok_or(Error::Corrupt("unwind table"))?;
        let has_pending_rules = words.iter().any(|word| word.kind() == RuleKind::Pending);
        Ok(Self { words, has_pending_rules, ..table })
    }

    /// The architecture that the binary is built for.
    #[inline]
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// Returns the table as BPF reads it. The layout may change, so store the artifact instead.
    #[doc(hidden)]
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        self.blob.as_bytes()
    }

    /// Returns the rule at an ELF address, or `None` where there is no CFI.
    pub fn lookup(&self, address: u64) -> Option<Rule> {
        self.decode(self.word_at(address))
    }

    #[doc(hidden)]
    pub fn header(&self) -> &TableHeader {
        &self.header
    }

    #[doc(hidden)]
    #[inline]
    pub fn spans(&self) -> &[CodeSpan] {
        self.array(size_of::<TableHeader>(), self.header.spans as usize).unwrap_or_default()
    }

    /// Returns the rule words, indexed by rule number. Number 0 is for gaps.
    #[doc(hidden)]
    #[inline]
    pub fn words(&self) -> &[RuleWord] {
        &self.words
    }

    #[doc(hidden)]
    pub fn word_at(&self, address: u64) -> RuleWord {
        self.search(address).unwrap_or(RuleWord::NO_CFI)
    }

    /// Returns the addresses and rule number of every row but the gaps, in order.
    #[doc(hidden)]
    pub fn ranges(&self) -> impl Iterator<Item = (Range<u64>, u32)> {
        let (mut open, shift) = ((0, 0), self.arch.instruction_shift());
        let changes = self.spans().iter().flat_map(move |span| {
            (0..span.len >> shift).step_by(1 << BLOCK_SHIFT).flat_map(move |x| {
                let slots = self.slots();
                let block = self.block(span, x).unwrap_or_default();
                let end = block.end;
                block
                    .filter(move |&at| at + 1 == end || slots[at + 1].offset != slots[at].offset)
                    .filter_map(move |at| {
                        let address = span.start + ((x + u64::from(slots[at].offset)) << shift);
                        Some((address, rule_number(&slots[..=at])?))
                    })
            })
        });
        changes.filter_map(move |change| {
            let (mut start, number) = std::mem::replace(&mut open, change);
            if self.is_padded(number) {
                start = (start >> shift | u64::from(PADDING_MASK)).saturating_add(1) << shift;
            }
            (number != 0 && start < change.0).then_some((start..change.0, number))
        })
    }

    #[doc(hidden)]
    pub fn has_pending_rules(&self) -> bool {
        self.has_pending_rules
    }

    /// Decodes the table back to rows. It doesn't know their sources.
    pub(crate) fn to_rows(&self) -> Rows {
        let mut rows = Rows::default();
        let intern = |&word: &RuleWord| Some(rows.intern(self.decode(word)?));
        let ids: Vec<_> = self.words().iter().map(intern).collect();
        for (range, number) in self.ranges() {
            ids[number as usize]
                .into_iter()
                .for_each(|id| rows.push(range.clone(), id, Source::Code));
        }
        rows
    }

    /// Returns each row's rule number, including gaps, in reverse order. This is much quicker than
    /// [`Self::ranges`].
    pub(crate) fn rule_numbers(&self) -> impl Iterator<Item = u32> {
        let mut slots = self.slots();
        std::iter::from_fn(move || {
            let number = rule_number(slots)?;
            let taken = match slots.last()?.code {
                ..SHORT_ESCAPE => 1,
                LONG_ESCAPE => 4,
                _ => 2,
            };
            slots = &slots[..slots.len() - taken];
            Some(number)
        })
    }

    /// Returns the flags and steps of an extended rule.
    #[doc(hidden)]
    pub fn record(&self, word: RuleWord) -> Option<(u32, &[RuleStep])> {
        let offset = word.operand() as usize;
        let record: &Record = self.array(offset, 1)?.first()?;
        let steps = self.array(offset + size_of::<Record>(), record.steps as usize)?;
        (offset.is_multiple_of(8) && steps.len() <= max_record_steps(self.arch))
            .then_some((record.flags, steps))
    }

    /// Decodes the bytecode of a [`step::RUN`] step.
    #[doc(hidden)]
    pub fn bytecode(&self, step: &RuleStep) -> Option<Expression> {
        let code: &[BytecodeOp] = self.array(step.operand.try_into().ok()?, step.detail.into())?;
        code.iter().map(|i| i.decode(self.arch)).collect::<Option<_>>().map(Expression)
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    fn search(&self, address: u64) -> Option<RuleWord> {
        let spans = self.spans();
        let span = spans[..spans.partition_point(|span| span.start <= address)].last()?;
        let x =
            Some(address - span.start).filter(|&y| y < span.len)? >> self.arch.instruction_shift();
        let (slots, block) = (self.slots(), self.block(span, x)?);
        let passed = slots.get(block.clone())?.partition_point(|slot| slot.offset <= x as u8);
        let found = &slots[..block.start + passed];
        let number = rule_number(found)?;
        if self.is_padded(number) && passed > 0 && found.last()?.offset ^ x as u8 <= PADDING_MASK {
            return None;
        }
        self.words().get(number as usize).copied()
    }

    #[inline]
    fn is_padded(&self, number: u32) -> bool {
        is_packed(self.arch) && number == PADDED
    }

    /// Returns the number of distinct rules.
    pub(crate) fn rule_count(&self) -> usize {
        self.words.len() - 1 - usize::from(is_packed(self.arch))
    }

    /// Returns the slot numbers of the block that contains instruction index `x` of a span.
    #[inline]
    fn block(&self, span: &CodeSpan, x: u64) -> Option<Range<usize>> {
        let (group, block) = ((x >> GROUP_SHIFT) as usize, (x >> BLOCK_SHIFT) as usize);
        let base = *self.array::<u32>(span.groups as usize + 4 * group, 1)?.first()?;
        let &[low, next] = self.array::<u16>(span.blocks as usize + 2 * block, 2)? else {
            return None;
        };
        let first = base as usize + usize::from(low.wrapping_sub(base as u16));
        Some(first..first + usize::from(next.wrapping_sub(low)))
    }

    #[inline]
    fn slots(&self) -> &[RowSlot] {
        let TableHeader { slots, slot_count, .. } = self.header;
        self.array(slots as usize, slot_count as usize).unwrap_or_default()
    }

    #[inline]
    fn array<T: FromBytes + Immutable>(&self, offset: usize, count: usize) -> Option<&[T]> {
        let len = count.checked_mul(size_of::<T>())?;
        <[T]>::ref_from_bytes(self.as_bytes().get(offset..)?.get(..len)?).ok()
    }
}

/// Decodes the rule number of the last row in `slots`.
#[inline]
fn rule_number(slots: &[RowSlot]) -> Option<u32> {
    let bytes = match slots {
        [.., last] if last.code < SHORT_ESCAPE => [0, 0, 0, last.code],
        [.., low, last] if last.code < LONG_ESCAPE => [0, 0, last.code - SHORT_ESCAPE, low.code],
        [.., top, high, low, _] => [0, top.code, high.code, low.code],
        _ => return None,
    };
    Some(u32::from_be_bytes(bytes))
}

impl PartialEq for Table {
    fn eq(&self, other: &Self) -> bool {
        self.blob == other.blob
    }
}

impl Eq for Table {}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Table").field("header", &self.header).finish_non_exhaustive()
    }
}

//! Packs rows into a table.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::HashMap;
use zerocopy::IntoBytes;

use super::encode::{Encoded, encode};
use super::layout::*;
use super::{Table, pool};
use crate::elf::MAX_CODE_BYTES;
use crate::rows::{PackedRow, Rows};
use crate::{Arch, Error, Frame, Rule};

/// Segments further apart than this get separate spans.
const MAX_SPAN_GAP: u64 = 4 << 20;

impl Table {
    /// Builds a table from rows. They must lie in `code`, the sorted ranges of the executable
    /// segments.
    #[doc(hidden)]
    pub fn build(arch: Arch, rows: &Rows, code: &[Range<u64>]) -> Result<Self, Error> {
        let spans = spans(arch, rows.rows(), code)?;
        let (rules, numbers) = number_rules(arch, rows);

        let rules_offset = size_of::<TableHeader>() + spans.len() * size_of::<CodeSpan>();
        let place = |blob: &mut Vec<u8>| {
            let words: Vec<_> = rules.iter().map(|rule| rule.place(blob)).collect();
            pool::pack(arch, &words)
        };
        // Records follow the words that point to them, so a first pass measures the words.
        let mut blob = vec![0; rules_offset + place(&mut Vec::new()).0.len()];
        let (words, first_rule) = place(&mut blob);
        let is_entry = |number: u32| match (&rules[number as usize], rules.get(PADDED as usize)) {
            (Encoded::Word(word), Some(Encoded::Word(entry))) => is_packed(arch) && word == entry,
            _ => false,
        };

        // The row before the first is a gap, and each span ends with one.
        let mut slots = vec![RowSlot { offset: 0, code: 0 }];
        let mut placed = Vec::new();
        for (addresses, rows) in spans {
            let firsts = push_span(arch, &mut slots, &addresses, rows, &numbers, is_entry);
            let groups = blob.len() as u32;
            for first in firsts.iter().step_by(1 << (GROUP_SHIFT - BLOCK_SHIFT)) {
                blob.extend(first.to_le_bytes());
            }
            let blocks = blob.len() as u32;
            blob.extend(firsts.iter().flat_map(|&first| (first as u16).to_le_bytes()));
            blob.resize(blob.len().next_multiple_of(8), 0);
            let (start, len) = (addresses.start, addresses.end - addresses.start);
            placed.push(CodeSpan { start, len, groups, blocks });
        }

        let header = TableHeader {
            version: VERSION,
            arch: arch as u16,
            spans: placed.len() as u32,
            rules: (rules_offset + first_rule) as u32,
            rule_count: rules.len() as u32,
            slots: blob.len() as u32,
            slot_count: slots.len() as u32,
        };
        blob.extend(slots.as_bytes());
        blob.resize(blob.len().next_multiple_of(8), 0);
        if blob.len() as u64 > MAX_TABLE_BYTES || rules.len() > MAX_RULES {
            return Err(Error::TooLarge { what: "unwind table", limit: MAX_TABLE_BYTES });
        }
        let front = [header.as_bytes(), placed.as_bytes(), &words].concat();
        blob[..front.len()].copy_from_slice(&front);
        Self::from_trusted(&blob)
    }
}

type SpanRows<'a> = (Range<u64>, &'a [PackedRow]);

fn spans<'a>(
    arch: Arch,
    rows: &'a [PackedRow],
    code: &[Range<u64>],
) -> Result<Vec<SpanRows<'a>>, Error> {
    let too_large = || Error::TooLarge { what: "code", limit: MAX_CODE_BYTES };
    let in_block = (1 << (BLOCK_SHIFT + arch.instruction_shift())) - 1;
    let mut spans = Vec::new();
    let mut rest = rows;
    let mut total = 0u64;
    for segments in code.chunk_by(|a, b| b.start - a.end <= MAX_SPAN_GAP) {
        let limit = segments[segments.len() - 1].end;
        let (own, later) = rest.split_at(rest.partition_point(|row| row.start < limit));
        rest = later;
        let (Some(first), Some(last)) = (own.first(), own.last()) else {
            continue;
        };
        let start = first.start & !in_block;
        // The gap after the last row needs a block to start in.
        let end = (arch.align(last.end) | in_block).checked_add(1);
        let end = end.ok_or(Error::Corrupt("program headers"))?;
        total = total.saturating_add(end - start);
        if total > MAX_CODE_BYTES {
            return Err(too_large());
        }
        spans.push((start..end, own));
    }
    Ok(spans)
}

/// Numbers the rules in use, most common first after the gap's. Returns them, and the number of
/// each `RuleId`.
fn number_rules(arch: Arch, rows: &Rows) -> (Vec<Encoded>, Vec<u32>) {
    let mut uses = vec![0u32; rows.rules().len()];
    for row in rows.rows() {
        uses[row.rule.0 as usize] += 1;
    }
    let mut order: Vec<_> = (0..uses.len()).filter(|&id| uses[id] > 0).collect();
    order.sort_by_key(|&id| Reverse(uses[id]));

    let mut rules = vec![Encoded::Word(RuleWord::NO_CFI)];
    if is_packed(arch) {
        rules.push(encode(arch, &Rule::Frame(Frame::at_entry(arch))));
    }
    let mut numbers = vec![0; uses.len()];
    // Different rules can encode to the same bytes, so deduplicate those.
    let mut seen = HashMap::default();
    for id in order {
        let rule = encode(arch, &rows.rules()[id]);
        let mut bytes = Vec::new();
        let word = rule.place(&mut bytes);
        numbers[id] = *seen.entry((word, bytes)).or_insert_with(|| {
            rules.push(rule);
            rules.len() as u32 - 1
        });
    }
    (rules, numbers)
}

/// Appends the slots of a span. Returns the number of each block's first slot, plus one entry for
/// the end.
fn push_span(
    arch: Arch,
    slots: &mut Vec<RowSlot>,
    span: &Range<u64>,
    rows: &[PackedRow],
    numbers: &[u32],
    is_entry: impl Fn(u32) -> bool,
) -> Vec<u32> {
    // An instruction has the rule of its first byte.
    let place = |address: u64| (arch.align(address) - span.start) >> arch.instruction_shift();
    let blocks = (place(span.end) >> BLOCK_SHIFT) as usize;
    let mut firsts = Vec::with_capacity(blocks + 1);
    let mut push = |place: u64, number: u32| {
        let block = (place >> BLOCK_SHIFT) as usize;
        firsts.resize(block + 1, slots.len() as u32);
        let codes: &[u8] = match number.to_be_bytes() {
            [_, 0, 0, low] if low < SHORT_ESCAPE => &[low],
            [_, 0, high, low] if high < LONG_ESCAPE - SHORT_ESCAPE => &[low, SHORT_ESCAPE + high],
            [_, top, high, low] => &[top, high, low, LONG_ESCAPE],
        };
        let offset = place as u8;
        slots.extend(codes.iter().map(|&code| RowSlot { offset, code }));
    };
    let (mut current, mut covered) = (0, 0);
    for row in rows {
        let (start, end, number) = (place(row.start), place(row.end), numbers[row.rule.0 as usize]);
        if start == end {
            continue;
        }
        if current != 0 && covered != start {
            let is_padding = start == (covered | u64::from(PADDING_MASK)) + 1 && is_entry(number);
            push(covered, if is_padding { PADDED } else { 0 });
            current = if is_padding { number } else { 0 };
        }
        if current != number {
            push(start, number);
        }
        (current, covered) = (number, end);
    }
    if current != 0 {
        push(covered, 0);
    }
    firsts.resize(blocks + 1, slots.len() as u32);
    firsts
}

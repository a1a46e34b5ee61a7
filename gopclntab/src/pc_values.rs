//! The delta encoding that maps a function's addresses to stack heights, lines and indexes.

use std::ops::Range;

/// An iterator over one function's address ranges, each with a value. The ranges are ascending,
/// adjacent and not empty. If the table is corrupt, the iterator ends early.
#[derive(Debug, Clone)]
pub struct PcValues<'a> {
    bytes: &'a [u8],
    remaining: Range<u64>,
    quantum: u64,
    value: i32,
    is_first: bool,
}

impl<'a> PcValues<'a> {
    pub(crate) fn new(bytes: &'a [u8], function: Range<u64>, quantum: u8) -> Self {
        PcValues { bytes, remaining: function, quantum: quantum.into(), value: -1, is_first: true }
    }

    /// Returns the value at one address.
    pub fn at(mut self, address: u64) -> Option<i32> {
        let (_, value) = self.find(|(range, _)| range.contains(&address))?;
        Some(value)
    }

    fn varint(&mut self) -> Option<u32> {
        let mut value = 0;
        for shift in (0..32).step_by(7) {
            let byte = *self.bytes.split_off_first()?;
            value |= u32::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    fn decode(&mut self) -> Option<(Range<u64>, i32)> {
        // The assembler can emit a step of length zero, where a value changes twice at one address.
        const MAX_EMPTY_STEPS: usize = 16;
        for _ in 0..MAX_EMPTY_STEPS {
            let zigzag = self.varint()?;
            if self.remaining.is_empty() || (zigzag == 0 && !self.is_first) {
                return None;
            }
            self.is_first = false;
            let delta = (zigzag >> 1) as i32 ^ -((zigzag & 1) as i32);
            self.value = self.value.wrapping_add(delta);
            let start = self.remaining.start;
            let length = u64::from(self.varint()?) * self.quantum;
            self.remaining.start = start.saturating_add(length).min(self.remaining.end);
            if length > 0 {
                return Some((start..self.remaining.start, self.value));
            }
        }
        None
    }
}

impl Iterator for PcValues<'_> {
    type Item = (Range<u64>, i32);

    fn next(&mut self) -> Option<Self::Item> {
        let item = self.decode();
        if item.is_none() {
            self.bytes = &[];
        }
        item
    }
}

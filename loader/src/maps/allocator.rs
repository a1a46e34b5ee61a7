//! Allocates byte ranges within a BPF array.

use std::collections::BTreeMap;
use std::ops::Range;

/// Ranges start on a cache line, so that a small one takes no more lines than it must.
const ALIGNMENT: usize = 64;

/// A first-fit allocator, whose free ranges merge with their neighbours.
#[derive(Default)]
pub struct Allocator {
    /// Maps the start of each free range to its end.
    free: BTreeMap<usize, usize>,
}

impl Allocator {
    pub fn new(range: Range<usize>) -> Self {
        let mut allocator = Self::default();
        allocator.release(range.start.next_multiple_of(ALIGNMENT)..range.end);
        allocator
    }

    pub fn allocate(&mut self, bytes: usize) -> Option<Range<usize>> {
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        let (&start, &end) = self.free.iter().find(|&(start, end)| end - start >= bytes)?;
        self.free.remove(&start);
        if start + bytes < end {
            self.free.insert(start + bytes, end);
        }
        Some(start..start + bytes)
    }

    pub fn release(&mut self, range: Range<usize>) {
        let end = self.free.remove(&range.end).unwrap_or(range.end);
        match self.free.range_mut(..range.start).next_back() {
            Some((_, previous_end)) if *previous_end == range.start => *previous_end = end,
            _ => drop(self.free.insert(range.start, end)),
        }
    }

    pub fn free_bytes(&self) -> usize {
        self.free.iter().map(|(start, end)| end - start).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn released_neighbours_merge() {
        let mut allocator = Allocator::new(1..320);
        let ranges = [1, 65, 64].map(|bytes| allocator.allocate(bytes).unwrap());
        assert_eq!(ranges, [64..128, 128..256, 256..320]);
        assert_eq!(allocator.allocate(1), None);
        for index in [0, 2, 1] {
            assert_eq!(allocator.allocate(256), None);
            allocator.release(ranges[index].clone());
        }
        assert_eq!(allocator.allocate(256), Some(64..320));
    }
}

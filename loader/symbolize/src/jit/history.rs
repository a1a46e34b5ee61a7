//! Finds which of a sequence of ranges was the last to cover an address, at any point in the
//! sequence.

use std::io;
use std::iter::successors;
use std::ops::Range;

use crate::limits;

/// A segment tree, which keeps a look-up fast however the ranges overlap. Its leaves are the
/// intervals between consecutive `bounds`, and node `n` has the children `2n` and `2n + 1`.
#[derive(Default)]
pub(super) struct RangeHistory {
    bounds: Vec<u64>,
    /// Sorted pairs of a node and the index of a range that covers all of that node.
    filled: Vec<(u32, u32)>,
}

impl RangeHistory {
    pub fn new(ranges: impl Iterator<Item = Range<u64>> + Clone) -> io::Result<Self> {
        let mut bounds = Vec::from_iter(ranges.clone().flat_map(|range| [range.start, range.end]));
        bounds.sort_unstable();
        bounds.dedup();
        let leaf = |address| (bounds.len() + bounds.partition_point(|&at| at < address)) as u32;
        let mut filled = Vec::new();
        for (number, range) in (0..).zip(ranges) {
            let (mut first, mut end) = (leaf(range.start), leaf(range.end));
            while first < end {
                filled.extend((first % 2 == 1).then_some((first, number)));
                filled.extend((end % 2 == 1).then_some((end - 1, number)));
                (first, end) = (first.div_ceil(2), end / 2);
            }
            limits::check_held(size_of_val(filled.as_slice()))?;
        }
        filled.sort_unstable();
        Ok(Self { bounds, filled })
    }

    /// Returns the index of the last range that holds `address`, among the first `count` ranges.
    pub fn last_at(&self, address: u64, count: usize) -> Option<usize> {
        let stretch = self.bounds.partition_point(|&at| at <= address).checked_sub(1)?;
        let leaf = (self.bounds.len() + stretch) as u32;
        let last_in = |node| {
            let before = self.filled.partition_point(|&entry| entry < (node, count as u32));
            self.filled[..before].last().filter(|entry| entry.0 == node)
        };
        let nodes = successors(Some(leaf), |&node| (node > 1).then_some(node / 2));
        nodes.filter_map(last_in).map(|&(_, number)| number as usize).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_search_of_all_ranges() {
        for count in 0..40 {
            let range = |number: u64| number * count * 7 % 31..(number * number + count) % 37;
            let ranges = Vec::from_iter((0..count).map(range));
            let history = RangeHistory::new(ranges.iter().cloned()).unwrap();
            for (address, count) in (0..40).flat_map(|a| (0..=ranges.len()).map(move |c| (a, c))) {
                let expected = ranges[..count].iter().rposition(|range| range.contains(&address));
                assert_eq!(history.last_at(address, count), expected);
            }
        }
    }
}

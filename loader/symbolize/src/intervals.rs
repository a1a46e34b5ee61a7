//! A map from address ranges to values.
//!
//! The `rangemap` crate is not used, because this map is built once and then only searched, for
//! which a sorted vector is smaller and faster than a tree.

use std::collections::BinaryHeap;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AddressInterval<T> {
    pub start: u64,
    pub end: u64,
    pub value: T,
}

/// A map from addresses to values, kept as sorted ranges that don't overlap.
pub(crate) struct IntervalMap<T>(Vec<AddressInterval<T>>);

impl<T> Default for IntervalMap<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Copy> IntervalMap<T> {
    /// Builds the map from ranges that may overlap. Where they do, the one that is later in
    /// `layers` wins.
    pub fn from_layers(layers: &[AddressInterval<T>]) -> Self {
        let mut by_start: Vec<(u64, usize)> = layers.iter().map(|l| l.start).zip(0..).collect();
        by_start.sort_unstable();
        let mut waiting = by_start.into_iter().peekable();
        let mut open = BinaryHeap::new();
        let mut flattened: Vec<AddressInterval<T>> = Vec::with_capacity(layers.len());
        let (mut start, mut previous) = (0, None);
        loop {
            while let Some((_, layer)) = waiting.next_if(|&(next, _)| next <= start) {
                open.push(layer);
            }
            while open.peek().is_some_and(|&top| layers[top].end <= start) {
                open.pop();
            }
            let next = waiting.peek().map(|&(next, _)| next);
            start = match (open.peek().copied(), next) {
                (None, None) => break,
                (None, Some(next)) => next,
                (Some(top), _) => {
                    let AddressInterval { end, value, .. } = layers[top];
                    let end = end.min(next.unwrap_or(end));
                    match flattened.last_mut() {
                        Some(last) if previous == Some(top) => last.end = end,
                        _ => flattened.push(AddressInterval { start, end, value }),
                    }
                    previous = Some(top);
                    end
                }
            };
        }
        flattened.shrink_to_fit();
        Self(flattened)
    }

    /// Returns the value at `address`. Lowers `until` to the next address at which the answer
    /// changes.
    pub fn find(&self, address: u64, until: &mut u64) -> Option<T> {
        let next = self.0.get(self.0.partition_point(|i| i.end <= address))?;
        let inside = next.start <= address;
        *until = (*until).min(if inside { next.end } else { next.start });
        inside.then_some(next.value)
    }

    pub fn iter(&self) -> std::slice::Iter<'_, AddressInterval<T>> {
        self.0.iter()
    }

    /// Returns the intervals that overlap `range`.
    pub fn overlapping(&self, range: &Range<u64>) -> &[AddressInterval<T>] {
        let rest = &self.0[self.0.partition_point(|i| i.end <= range.start)..];
        &rest[..rest.partition_point(|i| i.start < range.end)]
    }

    pub fn get(&self, address: u64) -> Option<T> {
        self.find(address, &mut { u64::MAX })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_search_of_all_layers() {
        let mut state = 1u64;
        let mut random = |limit| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            (state >> 33) % limit
        };
        for _ in 0..500 {
            let layers: Vec<_> = (0..random(12))
                .map(|value| AddressInterval { start: random(40), end: random(40), value })
                .collect();
            let topmost = |address| {
                let covers =
                    |layer: &&AddressInterval<u64>| (layer.start..layer.end).contains(&address);
                layers.iter().rfind(covers).map(|layer| layer.value)
            };
            let flattened = IntervalMap::from_layers(&layers);
            for address in 0..42 {
                let mut until = 50;
                assert_eq!(flattened.find(address, &mut until), topmost(address));
                let change = (address..50).find(|&next| topmost(next) != topmost(address));
                assert_eq!(until, change.unwrap_or(50));
            }
        }
    }
}

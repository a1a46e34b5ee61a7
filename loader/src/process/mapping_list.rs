//! A sorted list of mappings that is cheap to copy and to change, however long it is.

use std::ops::Range;
use std::sync::{Arc, Weak};

use super::{CodeMapping, MappedCode, RuntimeAddress};

/// A change copies at most one block, and a longer block is split in two.
const MAX_BLOCK: usize = 256;

type Blocks = Vec<Arc<Vec<CodeMapping>>>;

/// Recognizes one state of a list, and holds no lease on its binaries.
#[derive(Default)]
pub struct SpaceId(Weak<Blocks>);

/// The mappings don't overlap, and no block is empty. A copy doesn't see later changes.
#[derive(Clone, Default)]
pub struct MappingList(Arc<Blocks>);

impl MappingList {
    pub fn iter(&self) -> impl Iterator<Item = &CodeMapping> {
        self.0.iter().flat_map(|block| block.iter())
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|block| block.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn id(&self) -> SpaceId {
        SpaceId(Arc::downgrade(&self.0))
    }

    /// Returns whether this is an unchanged copy of the list that `id` was taken of.
    pub fn has_id(&self, id: &SpaceId) -> bool {
        std::ptr::eq(Arc::as_ptr(&self.0), id.0.as_ptr())
    }

    /// Returns the number of the last block that starts at or below an address, or else 0.
    fn block_of(&self, address: RuntimeAddress) -> usize {
        self.0.get(1..).map_or(0, |it| it.partition_point(|it| it[0].addresses.start <= address))
    }

    pub fn find(&self, address: RuntimeAddress) -> Option<&CodeMapping> {
        let block = self.0.get(self.block_of(address))?;
        block.get(first_past(block, address)).filter(|it| it.addresses.start <= address)
    }

    pub fn overlapping(
        &self,
        Range { start, end }: Range<RuntimeAddress>,
    ) -> impl Iterator<Item = &CodeMapping> {
        let blocks = self.0[self.block_of(start)..].iter();
        let later = blocks.flat_map(move |block| &block[first_past(block, start)..]);
        later.take_while(move |mapping| mapping.addresses.start < end)
    }

    /// Adds a mapping, which replaces those parts of others that it overlaps. JIT code is merged with
    /// neighbouring JIT code that is at most `gap` bytes away.
    pub fn insert(&mut self, mut new: CodeMapping, gap: u64) {
        let Range { start, end } = new.addresses;
        let is_jit = |mapping: &&CodeMapping| matches!(mapping.code, MappedCode::Jit);
        if is_jit(&&new) {
            if self.find(start).filter(is_jit).is_some_and(|old| end <= old.addresses.end) {
                return;
            }
            let below = RuntimeAddress(start.0.saturating_sub(gap + 1))..start;
            let above = end..RuntimeAddress(end.0.saturating_add(gap + 1));
            let (before, after) = (self.overlapping(below).last(), self.overlapping(above).next());
            new.addresses = before.filter(is_jit).map_or(start, |it| it.addresses.start)
                ..after.filter(is_jit).map_or(end, |it| it.addresses.end);
        }
        self.replace(new);
    }

    fn replace(&mut self, new: CodeMapping) {
        let Range { start, end } = new.addresses;
        let (first, last) = (self.block_of(start), self.block_of(end.previous().max(start)));
        let blocks = Arc::make_mut(&mut self.0);
        if blocks.is_empty() {
            return blocks.push(Arc::new(vec![new]));
        }
        let later = Vec::from_iter(blocks.drain(first + 1..=last));
        let block = Arc::make_mut(&mut blocks[first]);
        block.extend(later.iter().flat_map(|later| later.iter().cloned()));

        let from = first_past(block, start);
        let replaced = from..from + block[from..].partition_point(|it| it.addresses.start < end);
        let part = |old: &CodeMapping, addresses: Range<RuntimeAddress>| {
            (!addresses.is_empty()).then(|| CodeMapping { addresses, code: old.code.clone() })
        };
        let old = &block[replaced.clone()];
        let before = old.first().and_then(|old| part(old, old.addresses.start..start));
        let after = old.last().and_then(|old| part(old, end..old.addresses.end));
        block.splice(replaced, [before, Some(new), after].into_iter().flatten());
        if block.len() > MAX_BLOCK {
            let upper = block.split_off(block.len() / 2);
            blocks.insert(first + 1, Arc::new(upper));
        }
    }
}

/// Returns the index of the first mapping that ends above an address.
fn first_past(block: &[CodeMapping], address: RuntimeAddress) -> usize {
    block.partition_point(|mapping| mapping.addresses.end <= address)
}

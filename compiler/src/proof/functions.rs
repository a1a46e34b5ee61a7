//! The extents of a binary's functions, from its FDEs.

use std::ops::Range;

use crate::cfi;
use crate::elf::{Image, find_eh_frame};

/// The code of each FDE in `.eh_frame`.
#[derive(Default)]
pub struct Functions {
    /// The address that the offsets count from.
    base: u64,
    /// The ranges, sorted by start. Offsets take half the memory of addresses.
    offsets: Box<[Range<u32>]>,
}

impl Functions {
    /// Returns `None` if some FDE may be missing, so that code outside the known ones could still
    /// have landing pads.
    pub fn read(image: &Image) -> Option<Self> {
        let Some(found) = find_eh_frame(image).ok()? else { return Some(Self::default()) };
        let code = image.headers.code();
        let base = code.first()?.start;
        let offset = |address: u64| u32::try_from(address - base).ok();
        let ranges = cfi::function_ranges(image.headers.arch, &found, &code)?;
        let offsets =
            ranges.into_iter().map(|range| Some(offset(range.start)?..offset(range.end)?));
        Some(Self { base, offsets: offsets.collect::<Option<_>>()? })
    }

    /// Returns the first function that ends after `address`. It may start after it too.
    pub fn at_or_after(&self, address: u64) -> Option<Range<u64>> {
        let absolute = |range: &Range<u32>| {
            self.base + u64::from(range.start)..self.base + u64::from(range.end)
        };
        let next = self.offsets.partition_point(|range| absolute(range).start <= address);
        let mut near = self.offsets[next.saturating_sub(1)..].iter().map(absolute);
        near.find(|range| range.end > address)
    }
}

//! Tests a table's frame-pointer bitmap, which spares a frame the rule cache and the table.

use std::mem::size_of;

use ehbpf_compiler::layout::{FRAME_POINTER_GRANULE_SHIFT, RuleKind, x86_64};
use ehbpf_ir::{Int, Ptr, field};

use crate::Config;
use crate::generator::Generator;
use crate::generator::scratch::Scratch;
use crate::layout::BitmapHeader;

/// The `bits` and `words` of the [`CachedRule`](super::cache::CachedRule) that a set bit stands for.
pub const RULE: (u64, u64) = (RuleKind::Fp as u64 | 2 << x86_64::FP_SHIFT, 2);

impl Config {
    /// An embedder sizes the `tables` map by the tables alone.
    pub fn has_bitmaps(&self) -> bool {
        !self.triggers.is_empty() && self.arch.link().is_none()
    }
}

/// Remembers the bitmap of the mapping in `Scratch::mapping`, if its table has one.
pub fn remember(g: &Generator<'_>, scratch: Ptr<'_>) {
    let (b, table) = (scratch.builder(), scratch.load(field!(Scratch, mapping.table)));
    let header = g.tables(table - size_of::<BitmapHeader>());
    let length = header.load(field!(BitmapHeader, length));
    b.if_(length.ne(0), || {
        let origin =
            scratch.load(field!(Scratch, mapping.bias)) + header.load(field!(BitmapHeader, start));
        let start = scratch.load(field!(Scratch, mapping.start));
        let end = start + scratch.load(field!(Scratch, mapping.length));
        let start = b.select(origin.gt(start), origin, start);
        let end = b.select((origin + length).lt(end), origin + length, end);
        scratch.store(field!(Scratch, bitmap.start), start);
        scratch.store(field!(Scratch, bitmap.length), b.select(start.lt(end), end - start, 0));
        scratch.store(field!(Scratch, bitmap.origin), origin);
        scratch
            .store(field!(Scratch, bitmap.bits), table + header.load(field!(BitmapHeader, offset)));
    });
}

/// Runs `found` if the remembered bitmap says that `address` has the frame pointer's rule.
pub fn test<'f>(g: &Generator<'_>, scratch: Ptr<'f>, address: Int<'f>, found: impl FnOnce()) {
    let (b, within) = (scratch.builder(), address - scratch.load(field!(Scratch, bitmap.start)));
    b.if_(within.lt(scratch.load(field!(Scratch, bitmap.length))), || {
        let granule =
            (address - scratch.load(field!(Scratch, bitmap.origin))) >> FRAME_POINTER_GRANULE_SHIFT;
        let byte = g.tables(scratch.load(field!(Scratch, bitmap.bits)) + (granule >> 3)).load8(0);
        b.if_((byte >> (granule & 7)).any_bits(1), found);
    });
}

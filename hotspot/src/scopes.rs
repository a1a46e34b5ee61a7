//! Finds the methods that are inlined at an address of a compiled one.

use crate::code_cache::Blob;
use crate::stream::{MAX_NUMBER_BYTES, Stream};
use crate::{Layout, Memory};

/// Method handles aside, HotSpot inlines 15 deep.
const MAX_SCOPES: usize = 256;
/// How many descriptors with no scope are passed over.
const MAX_EMPTY_DESCRIPTORS: usize = 16;

/// A `Method`, and the index of its bytecode if that is known.
pub(crate) type Scope = (u64, Option<u64>);

/// Returns the first descriptor with a scope from `pc` on, as its address and the offset of that scope.
/// The inner `None` means that there is none.
pub(crate) fn next_descriptor(
    layout: &Layout,
    memory: &Memory,
    blob: &Blob,
    pc: u64,
) -> Option<Option<(u64, u32)>> {
    let fields = &layout.scopes;
    let (start, size) =
        (fields.descriptors.of(blob.address, &blob.header), fields.descriptor_bytes.into());
    let count = fields.descriptors_end.of(blob.address, &blob.header).checked_sub(start)? / size;
    let read = |index: u64| {
        let descriptor = memory.bytes(start + index * size, size)?;
        let address = blob.code.wrapping_add_signed(fields.pc_offset.signed(&descriptor));
        Some((address, fields.scope_offset.of(&descriptor) as u32))
    };
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        if read(middle)?.0 < pc { low = middle + 1 } else { high = middle }
    }
    for index in (low..count).take(MAX_EMPTY_DESCRIPTORS) {
        if let found @ (_, 1..) = read(index)? {
            return Some(Some(found));
        }
    }
    Some(None)
}

/// Returns the scope at this offset and its callers, innermost first.
pub(crate) fn read(
    layout: &Layout,
    memory: &Memory,
    blob: &Blob,
    mut offset: u32,
) -> Option<Vec<Scope>> {
    let [start, metadata] =
        [layout.scopes.scopes, layout.scopes.metadata].map(|it| it.of(blob.address, &blob.header));
    let mut scopes = Vec::new();
    while offset != 0 && scopes.len() < MAX_SCOPES {
        let bytes = memory.bytes_up_to(start.wrapping_add(offset.into()), 3 * MAX_NUMBER_BYTES)?;
        let mut stream = Stream::new(&bytes, layout.version);
        offset = stream.unsigned()?;
        let index = u64::from(stream.unsigned()?.checked_sub(1)?);
        // The index of a method's entry is -1, and its line is that of the first bytecode.
        let bytecode = stream.unsigned()?.saturating_sub(1);
        scopes.push((memory.word(metadata.wrapping_add(8 * index))?, Some(bytecode.into())));
    }
    (offset == 0).then_some(scopes)
}

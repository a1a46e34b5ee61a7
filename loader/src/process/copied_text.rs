//! Recognizes a binary's code after the process has replaced it by a copy, as programs do to get
//! huge pages for their text.

use ehbpf_elf::{ElfAddress, PAGE_SIZES};

use super::procfs::Memory;
use super::region::Region;
use super::{Bias, RuntimeAddress};
use crate::binary::TargetBinary;

/// The copy is compared with the file at this many places, each of this many bytes.
const PLACES: u64 = 8;
const PLACE_BYTES: u64 = 64;
/// A breakpoint or a patch may lie at this many of the places.
const PATCHED_PLACES: usize = 1;

/// Returns whether `copy` could be the part of a file that comes before the mapping `next`.
pub fn could_precede(copy: &Region, next: &Region) -> bool {
    copy.file != next.file
        && next.offset.0.saturating_add(PAGE_SIZES[2]) > copy.length()
        && next.offset.0 > 0
}

/// Returns the bias at which `copy` holds code of `binary`, if it does. `next` is a mapping of the
/// binary's file that follows the copy in thread `tid`'s memory.
pub fn bias(tid: u32, copy: &Region, binary: &TargetBinary, next: &Region) -> Option<Bias> {
    let memory = Memory::open(tid).ok()?;
    // One page of the file may belong to several segments, so `next` may be of any of them.
    let mapped = next.offset.0..next.offset.0.saturating_add(next.length());
    let segments = binary.segments().iter();
    let near = segments.filter(|it| it.offset < mapped.end && mapped.start < it.offsets().end);
    let addresses = near.map(|it| it.address.wrapping_sub(it.offset).wrapping_add(mapped.start));
    let mut biases = addresses.map(|it| Bias::between(next.addresses.start, ElfAddress(it)));
    biases.find(|&bias| is_copy(&memory, copy, binary, bias) == Some(true))
}

fn is_copy(memory: &Memory, copy: &Region, binary: &TargetBinary, bias: Bias) -> Option<bool> {
    let [first, last] = [copy.addresses.start, copy.addresses.end].map(|it| bias.elf_address(it).0);
    let mut code = binary.segments().iter().filter(|segment| segment.executable);
    let segment = code.find(|it| it.address < last && first < it.addresses().end)?;
    let (start, end) = (segment.address.max(first), segment.addresses().end.min(last));
    let stride = end.checked_sub(start)?.checked_sub(PLACE_BYTES)? / (PLACES - 1);
    let contents = binary.contents.as_ref()?.input();
    let is_same = |address: u64| {
        let offset = segment.offset.checked_add(address - segment.address)?;
        let stored = contents.bytes_at(offset, PLACE_BYTES as usize).ok()?;
        let mut live = [0; PLACE_BYTES as usize];
        memory.read(RuntimeAddress(address.wrapping_add(bias.0)), &mut live).ok()?;
        Some(live == *stored)
    };
    let places = (0..PLACES).map(|place| start + place * stride);
    Some(places.filter(|&address| is_same(address) != Some(true)).count() <= PATCHED_PLACES)
}

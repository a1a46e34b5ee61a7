//! Finds the places where a linker's filler ends and a function starts, without decoding the code
//! between them.
//!
//! No function spans such a *fence*, so the code between two fences can be analysed alone. In a
//! binary from lld or mold, that is usually one function.

use std::io;
use std::ops::Range;

use ehbpf_elf::ElfAddress;

use super::step::Effect;
use crate::elf_file::ElfFile;
use crate::machine::MachineSupport;

/// The length of the filler that makes a fence. One byte alone may be a trap.
pub(super) const FILLER_BYTES: u64 = 2;
/// How much code before a fence is decoded, to rule out that the filler is a part of a constant.
const CHECKED_BYTES: u64 = 48;
/// How much code is read at a time.
const CHUNK_BYTES: u64 = 2 << 10;

/// Returns the last fence in `range` that is at or before `address`, and the first after it.
pub(super) fn around(
    elf: &ElfFile,
    machine: &MachineSupport,
    address: u64,
    range: Range<u64>,
) -> io::Result<[Option<u64>; 2]> {
    let Some(filler) = machine.filler else { return Ok([None; 2]) };
    let code = elf.contents_from(ElfAddress(range.start))?;
    let alignment = machine.function_alignment;
    // A fence needs room in the range for the bytes that show it.
    let first = range.start.saturating_add(CHECKED_BYTES);
    let search = |part: Range<u64>, order: Order| -> io::Result<Option<u64>> {
        let start = part.start - CHECKED_BYTES;
        let bytes = code.read_up_to(start - range.start, part.end - start)?;
        let is_fence = |&at: &u64| {
            let end = (at - start) as usize;
            end < bytes.len()
                && (bytes[end - 2], bytes[end - 1]) == (filler, filler)
                && bytes[end] != filler
                && ends_with_filler(machine, &bytes[end - CHECKED_BYTES as usize..end], at)
        };
        let units = part.start.div_ceil(alignment)..part.end.div_ceil(alignment);
        let mut aligned = units.map(|unit| unit * alignment);
        Ok(match order {
            Order::Ascending => aligned.find(is_fence),
            Order::Descending => aligned.rfind(is_fence),
        })
    };
    let split = address.saturating_add(1).max(first).min(range.end);
    let (mut before, mut low) = (None, split);
    while before.is_none() && low > first {
        let part = low.saturating_sub(CHUNK_BYTES).max(first)..low;
        low = part.start;
        before = search(part, Order::Descending)?;
    }
    let (mut after, mut high) = (None, split);
    while after.is_none() && high < range.end {
        let part = high..high.saturating_add(CHUNK_BYTES).min(range.end);
        high = part.end;
        after = search(part, Order::Ascending)?;
    }
    Ok([before, after])
}

enum Order {
    Ascending,
    Descending,
}

/// Returns whether `code`, which ends at `end`, ends with the last instruction of a function and
/// then filler. It may start inside an instruction, since decoding gets in step after a few.
fn ends_with_filler(machine: &MachineSupport, code: &[u8], end: u64) -> bool {
    let steps = (machine.steps)(code, end - code.len() as u64);
    let fillers = steps.iter().rev().take_while(|step| step.effect == Effect::Filler);
    let filler_start = fillers.last().map(|first| first.address);
    let last = steps.iter().rfind(|step| !step.effect.is_padding()).map(|step| step.effect);
    filler_start.is_some_and(|start| end - start >= FILLER_BYTES)
        && last.is_none_or(|last| match last {
            Effect::Call(_) => true,
            Effect::Data => false,
            other => !other.falls_through(),
        })
}

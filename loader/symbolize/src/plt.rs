//! PLT stubs, which have no symbols and are named after their relocations.

use std::io;
use std::ops::Range;

use foldhash::HashMap;

use crate::elf::{Contents, Dynamic, Elf, Relocation};
use crate::intervals::{Interval, Intervals};
use crate::machine::Machine;

/// The usual size. None is twice that.
pub(crate) const STUB_BYTES: u64 = 16;

#[derive(Clone, Copy)]
pub(crate) struct Stub {
    pub start: u64,
    pub target: Target,
}

#[derive(Clone, Copy)]
pub(crate) enum Target {
    /// An index into `.dynsym`.
    Symbol(u32),
    /// The address of the resolver of an IFUNC in the same binary.
    Resolver(u64),
}

/// How a stub tells its function.
pub(crate) enum Reference {
    GotSlot(u64),
    Relocation(u32),
}

pub(crate) fn stubs(elf: &Elf) -> io::Result<Intervals<Stub>> {
    let Some(machine) = Machine::of(elf) else { return Ok(Intervals::default()) };
    let (mut by_slot, mut in_order) = (HashMap::default(), Vec::new());
    Dynamic::parse(elf)?.relocations(|relocation: Relocation| {
        let target = match relocation.kind {
            kind if machine.imports.contains(&kind) => Target::Symbol(relocation.symbol),
            kind if kind == machine.indirect => Target::Resolver(relocation.addend),
            _ => return,
        };
        by_slot.insert(relocation.address, target);
        in_order.push((relocation.address, target));
    })?;
    let mut stubs = Vec::new();
    for region in regions(elf, &in_order) {
        let memory = Contents::plain(elf.memory_from(region.start)?);
        let code = memory.read_up_to(0, region.end - region.start)?;
        for (Range { start, end }, reference) in (machine.stubs)(&code, region.start) {
            let target = match reference {
                Reference::GotSlot(slot) => by_slot.get(&slot),
                Reference::Relocation(index) => in_order.get(index as usize).map(|r| &r.1),
            };
            stubs.extend(target.map(|&target| Interval {
                start,
                end: region.end.min(end),
                value: Stub { start, target },
            }));
        }
    }
    Ok(Intervals::paint(&stubs))
}

/// The sections that hold stubs.
pub(crate) fn sections(elf: &Elf) -> Vec<Range<u64>> {
    let names = [".plt", ".plt.sec", ".plt.got", ".iplt"];
    let sections = names.iter().filter_map(|name| elf.section(name));
    sections.map(|section| section.addresses()).collect()
}

fn regions(elf: &Elf, slots: &[(u64, Target)]) -> Vec<Range<u64>> {
    if !elf.sections.is_empty() {
        return sections(elf);
    }
    // Until it is bound, a slot points back into the PLT. `.plt.got` and `.plt.sec` follow.
    let lowest = slots.iter().map(|&(slot, _)| slot).min();
    let region = lowest.and_then(|slot| {
        let bytes = elf.memory_from(slot).ok()?.read_at(0, 8).ok()?;
        let start = u64::from_le_bytes(*bytes.first_chunk()?) & !(STUB_BYTES - 1);
        let size = (2 * slots.len() as u64 + 4) * STUB_BYTES;
        elf.memory_from(start).ok()?;
        Some(start..start.saturating_add(size))
    });
    region.into_iter().collect()
}

//! PLT stubs, which have no symbols and are named after their relocations.

use std::io;
use std::ops::Range;

use ehbpf_elf::ElfAddress;
use foldhash::HashMap;

use crate::elf_file::ElfFile;
use crate::intervals::{AddressInterval, IntervalMap};
use crate::machine::MachineSupport;

/// The usual size of a stub. No linker's stubs are twice as large.
pub(crate) const STUB_BYTES: u64 = 16;

#[derive(Clone, Copy)]
pub(crate) struct PltStub {
    pub start: u64,
    pub target: StubTarget,
}

#[derive(Clone, Copy)]
pub(crate) enum StubTarget {
    /// An index into `.dynsym`.
    Symbol(u32),
    /// The address of the resolver of an IFUNC in the same binary.
    Resolver(u64),
}

/// How a stub's code identifies the function that it calls.
pub(crate) enum StubOperand {
    /// It jumps through the GOT slot at this address.
    GotSlot(u64),
    /// It pushes the index of its relocation.
    Relocation(u32),
}

/// Finds the file's stubs, and what each of them calls.
pub(crate) fn stubs(elf: &ElfFile) -> io::Result<IntervalMap<PltStub>> {
    let Some(machine) = MachineSupport::of(elf) else { return Ok(IntervalMap::default()) };
    let (mut by_slot, mut in_order) = (HashMap::default(), Vec::new());
    elf.dynamic_relocations(|relocation| {
        let target = match relocation.kind {
            kind if machine.imports.contains(&kind) => StubTarget::Symbol(relocation.symbol),
            kind if kind == machine.indirect => StubTarget::Resolver(relocation.addend),
            _ => return,
        };
        by_slot.insert(relocation.address, target);
        in_order.push((relocation.address, target));
    })?;
    let mut stubs = Vec::new();
    for region in regions(elf, &in_order) {
        let memory = elf.contents_from(ElfAddress(region.start))?;
        let code = memory.read_up_to(0, region.end - region.start)?;
        for (Range { start, end }, reference) in (machine.stubs)(&code, region.start) {
            let target = match reference {
                StubOperand::GotSlot(slot) => by_slot.get(&slot),
                StubOperand::Relocation(index) => in_order.get(index as usize).map(|r| &r.1),
            };
            stubs.extend(target.map(|&target| AddressInterval {
                start,
                end: region.end.min(end),
                value: PltStub { start, target },
            }));
        }
    }
    Ok(IntervalMap::from_layers(&stubs))
}

/// Returns the addresses of the sections that hold stubs.
pub(crate) fn sections(elf: &ElfFile) -> Vec<Range<u64>> {
    let names = [".plt", ".plt.sec", ".plt.got", ".iplt"];
    let sections = names.iter().filter_map(|name| elf.section(name));
    sections.map(|section| section.addresses()).collect()
}

/// Returns the addresses to search for stubs. In a file with no sections, they are estimated.
fn regions(elf: &ElfFile, slots: &[(u64, StubTarget)]) -> Vec<Range<u64>> {
    if !elf.sections().is_empty() {
        return sections(elf);
    }
    // Until the dynamic loader binds it, a GOT slot points back into the PLT, so the lowest slot
    // shows where the PLT starts. The size allows for `.plt.got` and `.plt.sec`, which follow.
    let lowest = slots.iter().map(|&(slot, _)| slot).min();
    let region = lowest.and_then(|slot| {
        let bytes = elf.contents_from(ElfAddress(slot)).ok()?.read(0, 8).ok()?.into_owned();
        let start = u64::from_le_bytes(*bytes.first_chunk()?) & !(STUB_BYTES - 1);
        let size = (2 * slots.len() as u64 + 4) * STUB_BYTES;
        elf.contents_from(ElfAddress(start)).ok()?;
        Some(start..start.saturating_add(size))
    });
    region.into_iter().collect()
}

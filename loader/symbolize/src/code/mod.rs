//! Finds functions in the machine code itself, where neither an FDE nor a symbol's size shows them.
//!
//! Only the code around an address that is looked up is decoded, so the work depends on the number
//! of look-ups and not on the size of the binary.

mod listing;
mod partition;
mod step;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use ehbpf_elf::ElfAddress;

use crate::elf_file::ElfFile;
use crate::error::{WarningList, malformed};
use crate::function_symbols::FunctionSymbols;
use crate::machine::MachineSupport;
use listing::Listing;
pub(crate) use partition::Owner;
pub(crate) use step::{Effect, Step};

/// The size of the aligned blocks in which code is analysed. An answer depends only on its block,
/// and so not on the order of the look-ups.
const BLOCK_BYTES: u64 = 8 << 10;
/// How much code on each side of a block is decoded with it. The next margin is tried if the block
/// begins in a function whose start was not found.
const MARGINS: [u64; 3] = [4 << 10, 32 << 10, 256 << 10];
/// The most code that is decoded in one binary.
const MAX_DECODED_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub(crate) struct CodeFunctions {
    /// For each block that has been analysed, by its start: the addresses at which the owner
    /// changes.
    blocks: BTreeMap<u64, Vec<(u64, Owner)>>,
    decoded_bytes: u64,
    held_bytes: usize,
}

impl CodeFunctions {
    /// Returns what the code shows of the function at `address`. `gap` is the code around it that
    /// no FDE covers. Lowers `until` to the next address at which the answer may change.
    pub fn find(
        &mut self,
        elf: &ElfFile,
        symbols: &FunctionSymbols,
        gap: Range<u64>,
        address: u64,
        until: &mut u64,
        warnings: &mut WarningList,
    ) -> Owner {
        let aligned = address - address % BLOCK_BYTES;
        let block = aligned.max(gap.start)..aligned.saturating_add(BLOCK_BYTES).min(gap.end);
        let block = symbols.between_sized(address, block);
        if !block.contains(&address) {
            return Owner::default();
        }
        if !self.blocks.contains_key(&block.start) {
            let found = self.analyze(elf, symbols, &gap, &block);
            let found = warnings.check(&elf.path, "code with no FDE", found).unwrap_or_default();
            self.held_bytes += size_of_val(found.as_slice()) + size_of::<(u64, Vec<u8>)>();
            self.blocks.insert(block.start, found);
        }
        let changes = &self.blocks[&block.start];
        let (before, after) = changes.split_at(changes.partition_point(|it| it.0 <= address));
        *until = after.first().map_or(block.end, |next| next.0).min(*until);
        before.last().map_or_else(Owner::default, |change| change.1)
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    fn analyze(
        &mut self,
        elf: &ElfFile,
        symbols: &FunctionSymbols,
        gap: &Range<u64>,
        block: &Range<u64>,
    ) -> io::Result<Vec<(u64, Owner)>> {
        let mut changes = Vec::new();
        let Some(machine) = MachineSupport::of(elf).filter(|_| elf.has_code_at(block.start)) else {
            return Ok(changes);
        };
        for margin in MARGINS {
            let start = block.start.saturating_sub(margin);
            let wanted = start.max(gap.start)..block.end.saturating_add(margin).min(gap.end);
            let window = symbols.between_sized(block.start, wanted);
            let size = window.end.saturating_sub(window.start);
            self.decoded_bytes += size;
            if self.decoded_bytes > MAX_DECODED_BYTES {
                let limit = MAX_DECODED_BYTES >> 20;
                return Err(malformed(format!("more than {limit} MiB of it has been decoded")));
            }
            let code = elf.contents_from(ElfAddress(window.start))?;
            let steps = (machine.steps)(&code.read_up_to(0, size)?, window.start);
            let is_at_gap_start = window.start > start || start == gap.start;
            let listing =
                Listing::new(steps, symbols.starts_in(window), machine.function_alignment);
            changes = partition::partition(&listing, is_at_gap_start);
            changes.retain(|change| change.0 < block.end);
            let earlier = changes.partition_point(|change| change.0 <= block.start);
            changes.drain(..earlier.saturating_sub(1));
            if is_at_gap_start || changes.first().is_some_and(|first| first.1.start.is_some()) {
                break;
            }
        }
        changes.shrink_to_fit();
        Ok(changes)
    }
}

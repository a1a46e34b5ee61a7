//! Finds functions in the machine code itself, where neither an FDE nor a symbol's size shows them.
//!
//! Only the code around an address that is looked up is decoded, so the work depends on the number
//! of look-ups and not on the size of the binary.

mod fences;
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
use partition::Start;
pub(crate) use step::{Effect, Step};

/// What warnings call the code that is analysed here.
const SUBJECT: &str = "code with no FDE";
/// The longest code between two fences that is analysed as one piece.
const MAX_PIECE_BYTES: u64 = 64 << 10;
/// Longer code is analysed in aligned blocks of this size. An answer depends only on its piece or
/// its block, and so not on the order of the look-ups.
const BLOCK_BYTES: u64 = 8 << 10;
/// How much code on each side of a block is decoded with it. The next margin is tried if the block
/// begins in a function whose start was not found.
const MARGINS: [u64; 3] = [4 << 10, 32 << 10, 256 << 10];
/// The bytes that may be decoded for the wider margins in one binary, and how many more for each
/// block. Without a limit, crafted code could make every block need the widest margin.
const FREE_RETRY_BYTES: u64 = 256 << 20;
const RETRY_BYTES_PER_BLOCK: u64 = 8 * BLOCK_BYTES;

/// The addresses at which the owner changes, with the new owner.
type Changes = Vec<(u64, Owner)>;

#[derive(Default)]
pub(crate) struct CodeFunctions {
    /// Maps the start of each piece or block that has been analysed to its end and its owners.
    analysed: BTreeMap<u64, (u64, Changes)>,
    retried_bytes: u64,
    held_bytes: usize,
}

/// The code that no FDE covers around an address, and what is needed to decode it.
struct Gap<'a> {
    elf: &'a ElfFile,
    machine: MachineSupport,
    symbols: &'a FunctionSymbols,
    range: Range<u64>,
    /// Whether a fence lies at the start of `range`.
    starts_at_fence: bool,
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
        if self.analysed_at(address).is_none() {
            let block = block_at(address, &gap);
            let mut unit = symbols.between_sized(address, block);
            if !unit.contains(&address) {
                return Owner::default();
            }
            let mut changes = Changes::new();
            if let Some(machine) = MachineSupport::of(elf).filter(|_| elf.has_code_at(unit.start)) {
                let gap = Gap { elf, machine, symbols, range: gap, starts_at_fence: false };
                let found = self.analyze(gap, address, &mut unit, warnings);
                changes = warnings.check(&elf.path, SUBJECT, found).unwrap_or_default();
            }
            changes.shrink_to_fit();
            self.held_bytes += size_of_val(changes.as_slice()) + size_of::<(u64, u64, Changes)>();
            self.analysed.insert(unit.start, (unit.end, changes));
        }
        let Some((end, changes)) = self.analysed_at(address) else { return Owner::default() };
        let (before, after) = changes.split_at(changes.partition_point(|it| it.0 <= address));
        *until = after.first().map_or(*end, |next| next.0).min(*until);
        before.last().map_or_else(Owner::default, |change| change.1)
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    fn analysed_at(&self, address: u64) -> Option<&(u64, Changes)> {
        let (_, last) = self.analysed.range(..=address).next_back()?;
        (address < last.0).then_some(last)
    }

    /// Analyses the code at `address`. `unit` is its block, and becomes the code that the result
    /// is for.
    fn analyze(
        &mut self,
        mut gap: Gap,
        address: u64,
        unit: &mut Range<u64>,
        warnings: &mut WarningList,
    ) -> io::Result<Changes> {
        // The search goes further than the longest piece, so that all of a piece's addresses find
        // the same fences.
        let searched = gap.window(unit, 2 * MAX_PIECE_BYTES);
        let [before, after] = fences::around(gap.elf, &gap.machine, address, searched.clone())?;
        let piece = before.unwrap_or(searched.start)..after.unwrap_or(searched.end);
        gap.range = before.unwrap_or(gap.range.start)..after.unwrap_or(gap.range.end);
        gap.starts_at_fence = before.is_some();
        if piece.end - piece.start <= MAX_PIECE_BYTES {
            *unit = piece.clone();
            return gap.partition(piece, Start::BetweenFunctions);
        }
        *unit = unit.start.max(piece.start)..unit.end.min(piece.end);
        self.analyze_block(&gap, unit, warnings)
    }

    fn analyze_block(
        &mut self,
        gap: &Gap,
        block: &Range<u64>,
        warnings: &mut WarningList,
    ) -> io::Result<Changes> {
        let mut changes = Changes::new();
        let allowed = FREE_RETRY_BYTES + self.analysed.len() as u64 * RETRY_BYTES_PER_BLOCK;
        for margin in MARGINS {
            let window = gap.window(block, margin);
            if margin > MARGINS[0] {
                if self.retried_bytes > allowed {
                    let cause = malformed("too many of its functions start far away");
                    warnings.check::<()>(&gap.elf.path, SUBJECT, Err(cause));
                    break;
                }
                self.retried_bytes += window.end - window.start;
            }
            let is_at_gap_start = window.start > block.start.saturating_sub(margin)
                || window.start == gap.range.start;
            let start = if is_at_gap_start { Start::BetweenFunctions } else { Start::Anywhere };
            changes = gap.partition(window, start)?;
            changes.retain(|change| change.0 < block.end);
            let earlier = changes.partition_point(|change| change.0 <= block.start);
            changes.drain(..earlier.saturating_sub(1));
            if is_at_gap_start || changes.first().is_some_and(|first| first.1.start.is_some()) {
                break;
            }
        }
        Ok(changes)
    }
}

impl Gap<'_> {
    /// Returns `block` with up to `margin` bytes of the gap on each side.
    fn window(&self, block: &Range<u64>, margin: u64) -> Range<u64> {
        let start = block.start.saturating_sub(margin).max(self.range.start);
        let end = block.end.saturating_add(margin).min(self.range.end);
        self.symbols.between_sized(block.start, start..end)
    }

    fn partition(&self, window: Range<u64>, start: Start) -> io::Result<Changes> {
        // The filler before a fence shows the listing that a function starts there.
        let is_at_fence = self.starts_at_fence && window.start == self.range.start;
        let first = window.start - if is_at_fence { fences::FILLER_BYTES } else { 0 };
        let code = self.elf.contents_from(ElfAddress(first))?;
        let code = code.read_up_to(0, window.end.saturating_sub(first))?;
        let steps = (self.machine.steps)(&code, first);
        let entries = self.symbols.starts_in(window);
        let listing = Listing::new(steps, entries, self.machine.function_alignment);
        Ok(partition::partition(&listing, start))
    }
}

/// Returns the part of `gap` that is in the aligned block at `address`.
fn block_at(address: u64, gap: &Range<u64>) -> Range<u64> {
    let aligned = address - address % BLOCK_BYTES;
    aligned.max(gap.start)..aligned.saturating_add(BLOCK_BYTES).min(gap.end)
}

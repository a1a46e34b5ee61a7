//! Chooses the code that is analysed only when a stack reaches it.

use std::ops::Range;

use super::analysis::instruction_set::InstructionSet;
use super::program::{Program, Relocations};
use super::{Aarch64, X86_64, analysis, instructions, linkage, subtract};
use crate::compile::CallFrames;
use crate::elf::Image;
use crate::rows::Rows;
use crate::{Arch, Error, Rule};

/// Large gaps are analysed up front if they add up to no more than this, which takes a few tenths of
/// a second.
const MAX_UP_FRONT_BYTES: u64 = 1 << 20;
const LARGE_GAP_BYTES: u64 = 1 << 10;
/// V8's builtins need no analysis. They are searched for if the large gaps are no more than this.
const MAX_SEARCHED_BYTES: u64 = 8 << 20;
/// Only the whole code shows what a cold part belongs to, or that a function's address is taken. So
/// if a function gets no rules, all that is pending is analysed, provided that it is no more than this.
const MAX_WHOLE_BYTES: u64 = 16 << 20;
/// This much code is always analysed up front at the entry point, so that it is known as the root.
const ENTRY_BYTES: u64 = 256;
/// A smaller gap is padding.
const MIN_GAP_BYTES: u64 = 16;
/// GHC's code is searched for in this many pieces of this size.
const PROBES: u64 = 64;
const PROBE_BYTES: u64 = 32 << 10;

/// Removes the large gaps from a program if they are too much to analyse up front. `code` is the
/// executable sections.
pub fn leave_out_large_gaps<S: InstructionSet>(program: &mut Program, code: &[Range<u64>]) {
    // A small section, such as the PLT, has no functions to find a start among.
    let small = code.iter().filter(|range| range.end - range.start < MAX_UP_FRONT_BYTES);
    let entry = program.image.headers.entry;
    let mut large = subtract(program.gaps(), &Vec::from_iter(small.cloned()));
    large = subtract(&large, std::slice::from_ref(&(entry..entry.saturating_add(ENTRY_BYTES))));
    large.retain(|gap| gap.end - gap.start >= LARGE_GAP_BYTES);
    if (MAX_UP_FRONT_BYTES..=MAX_SEARCHED_BYTES).contains(&total(&large)) {
        large.retain(|gap| !analysis::holds_v8_builtins::<S>(program, gap));
    }
    // GHC's code is quick to give rules to, and must not be traced.
    if total(&large) > MAX_UP_FRONT_BYTES && !has_haskell_code::<S>(program, &large) {
        program.leave_out(&large);
        program.note_limit();
    }
}

fn has_haskell_code<S: InstructionSet>(program: &Program, gaps: &[Range<u64>]) -> bool {
    let all = gaps[0].start..gaps[gaps.len() - 1].end;
    let stride = ((all.end - all.start) / PROBES).max(PROBE_BYTES);
    let probes = Vec::from_iter(all.step_by(stride as usize).map(|at| at..at + PROBE_BYTES));
    let known = CallFrames::default();
    let probed = Program::new(program.image, &known, subtract(gaps, &subtract(gaps, &probes)));
    !analysis::haskell_code::<S>(&probed).ranges.is_empty()
}

/// Returns the code that has no rule in `rows`, and might get one.
pub fn gaps_to_defer(image: &Image, rows: &Rows) -> Vec<Range<u64>> {
    let gaps = instructions(image).into_iter().flat_map(|range| rows.gaps(range));
    gaps.filter(|gap| gap.end - gap.start >= MIN_GAP_BYTES).collect()
}

fn total(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

/// What the analysis needs to know of a whole binary. It is read once, for many analyses.
pub struct BinaryFacts {
    /// The code of each FDE, and the addresses of the function symbols. Both are sorted.
    described: Vec<Range<u64>>,
    symbols: Vec<u64>,
    relocations: Relocations,
}

impl BinaryFacts {
    pub fn read(image: &Image) -> Result<Self, Error> {
        let mut symbols = linkage::function_symbols(image);
        symbols.sort_unstable();
        symbols.dedup();
        let described = CallFrames::read(image, None)?.functions;
        Ok(Self { described, symbols, relocations: Relocations::default() })
    }

    /// Gives rules to the pending functions around `addresses`, so that none of those is pending.
    pub fn analyse_around(&self, image: &Image, mut rows: Rows, addresses: &[u64]) -> Rows {
        let pending = rows.take(&Rule::Pending);
        let mut known =
            CallFrames { rows, functions: self.described.clone(), ..Default::default() };
        let found = match image.headers.arch {
            Arch::X86_64 => self.analyse::<X86_64>(image, &known, pending, addresses),
            Arch::Aarch64 => self.analyse::<Aarch64>(image, &known, pending, addresses),
        };
        known.rows.overlay(&found);
        known.rows
    }

    fn analyse<S: InstructionSet>(
        &self,
        image: &Image,
        known: &CallFrames,
        pending: Vec<Range<u64>>,
        addresses: &[u64],
    ) -> Rows {
        let program = || {
            let mut program = Program::new(image, known, pending.clone());
            program.relocations = self.relocations.clone();
            program
        };
        let near = analysis::discover_around::<S>(program(), &self.symbols, addresses);
        let has_failed = near.rows().iter().any(|row| *near.rule(row.rule) == Rule::FramePointer);
        if has_failed && total(&pending) <= MAX_WHOLE_BYTES {
            let mut all = analysis::discover::<S>(program(), &instructions(image));
            all.clip(&pending);
            all.fill(&near);
            return all;
        }
        let mut all = Rows::uniform(&pending, Rule::Pending);
        all.overlay(&near);
        all
    }
}

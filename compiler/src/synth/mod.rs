//! Synthesizes rules for code that has no CFI, from Go's tables and from the machine code itself.
//!
//! `docs/internals/no-cfi.md` says what counts as proof of a rule. Code with no proof stays a gap.

pub(crate) mod aarch64;
pub(crate) mod analysis;
mod audit;
pub mod calls;
mod go;
mod linkage;
mod memory;
mod on_demand;
mod program;
pub(crate) mod x86_64;

use std::ops::Range;

pub use audit::{CfiFault, WrongCfi, audit};
pub(crate) use audit::{Correction, corrections};
pub(crate) use on_demand::{BinaryFacts, gaps_to_defer};

use crate::Arch;
use crate::compile::{Analysis, CallFrames};
use crate::elf::Image;
use aarch64::Aarch64;
use go::GoConventions;
use program::Program;
use x86_64::X86_64;

/// Adds rules for the gaps in `cfi`, and repairs rules that miss an outermost frame, an epilogue or
/// a stack switch.
pub fn complete(image: &Image, cfi: &mut CallFrames) {
    complete_with(image, cfi, Analysis::UpFront);
}

pub(crate) fn complete_with(image: &Image, cfi: &mut CallFrames, analysis: Analysis) {
    match image.headers.arch {
        Arch::X86_64 => complete_for::<X86_64>(image, cfi, analysis),
        Arch::Aarch64 => complete_for::<Aarch64>(image, cfi, analysis),
    }
}

/// Returns the code whose `.debug_frame` [`complete`] drops, sorted.
pub(crate) fn stale_debug_frame(image: &Image, cfi: &CallFrames) -> Vec<Range<u64>> {
    match image.headers.arch {
        Arch::X86_64 => analysis::stale_debug_frame::<X86_64>(image, cfi),
        Arch::Aarch64 => analysis::stale_debug_frame::<Aarch64>(image, cfi),
    }
}

fn complete_for<S: GoConventions>(image: &Image, cfi: &mut CallFrames, analysis: Analysis) {
    let stale = analysis::stale_debug_frame::<S>(image, cfi);
    if !stale.is_empty() {
        cfi.rows.clip(&subtract(&image.headers.code(), &stale));
        cfi.functions.retain(|function| cfi.rows.find(function.start).is_some());
    }
    let mut code = instructions(image);
    if let Some(go) = go::read::<S>(image) {
        // Go's own `.debug_frame` doesn't describe its stack switches, so drop it.
        cfi.rows.clip(&subtract(&image.headers.code(), &go.code));
        cfi.rows.overlay(&go.rows);
        cfi.is_cut_short.set(go.is_cut_short);
        code = subtract(&code, &go.code);
    }
    let repaired = analysis::repair::<S>(image, cfi);
    cfi.rows.overlay(&repaired);
    let gaps = code.iter().flat_map(|range| cfi.rows.gaps(range.clone()));
    let mut program = Program::new(image, cfi, gaps.collect());
    if analysis == Analysis::OnDemand {
        on_demand::leave_out_large_gaps::<S>(&mut program, &code);
    }
    let haskell = analysis::haskell_code::<S>(&program);
    program.leave_out(&haskell.ranges);
    let mut found = analysis::discover::<S>(program, &code);
    cfi.rows.overlay(&haskell.rows);
    found.clip(&image.headers.code());
    cfi.rows.overrule(found);
}

/// Returns the executable segments, sorted, minus any parts that the sections show to be data.
fn instructions(image: &Image) -> Vec<Range<u64>> {
    let mut segments = image.headers.code();
    segments.retain(|segment| segment.end < memory::USER_LIMIT);
    let sections = image.sections().iter().filter(|section| section.is_executable());
    let mut sections: Vec<_> = sections.map(|section| section.addresses()).collect();
    if sections.is_empty() {
        return segments;
    }
    sections.sort_by_key(|section| section.start);
    subtract(&segments, &subtract(&segments, &sections))
}

/// Returns the parts of `ranges` outside `holes`. Both must be sorted by start.
fn subtract(ranges: &[Range<u64>], holes: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut parts = Vec::new();
    let mut holes = holes.iter().peekable();
    let mut free = 0;
    for range in ranges {
        while let Some(hole) = holes.next_if(|hole| hole.start < range.end) {
            parts.push(range.start.max(free)..hole.start);
            free = free.max(hole.end);
        }
        parts.push(range.start.max(free)..range.end);
    }
    parts.retain(|part| !part.is_empty());
    parts
}

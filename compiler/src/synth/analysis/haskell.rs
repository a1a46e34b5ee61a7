//! Recognizes GHC's code. It keeps no return address on the C stack, and the tables between its
//! functions often decode as code that seems to return, so it must not be traced.

use std::iter::once;
use std::ops::Range;

use super::instruction_set::{Flow, Instruction, InstructionSet};
use crate::rows::Rows;
use crate::synth::program::Program;

const LEAST_MARKS: usize = 4;
const LEAST_BYTES: u64 = 1 << 10;
const MAX_DISTANCE: u64 = 256 << 10;
/// Between two marks that are further apart, there may be C or assembly with no CFI.
const MAX_TRUSTED_DISTANCE: u64 = 1 << 10;

#[derive(Default)]
pub struct HaskellCode {
    /// The parts of the gaps that must not be traced, sorted.
    pub ranges: Vec<Range<u64>>,
    /// The rules for those of them that are surely GHC's.
    pub rows: Rows,
}

pub fn haskell_code<S: InstructionSet>(program: &Program) -> HaskellCode {
    let Some((heap_check, _)) = S::GHC_MARKS.split_first() else { return HaskellCode::default() };
    let large = || program.gaps().iter().filter(|gap| gap.end - gap.start >= LEAST_BYTES);
    // The other marks are shorter, so they count only in a file that has the first.
    if large().all(|gap| runs(&program.memory.find(gap.clone(), heap_check)).next().is_none()) {
        return HaskellCode::default();
    }
    let (mut ranges, mut certain) = (Vec::new(), Vec::<Range<u64>>::new());
    for gap in large() {
        let found = S::GHC_MARKS.iter().flat_map(|mark| program.memory.find(gap.clone(), mark));
        let mut marks = Vec::from_iter(found);
        marks.sort_unstable();
        for run in runs(&marks) {
            let (first, last) = (run[0], run[run.len() - 1]);
            let is_edge = |part: Range<u64>| {
                part.end - part.start <= MAX_TRUSTED_DISTANCE
                    && !has_any::<S>(program, part, &[Flow::Return, Flow::Call, Flow::Trap])
            };
            let start = if is_edge(gap.start..first) { gap.start } else { first };
            let end = if is_edge(last..gap.end) { gap.end } else { last };
            ranges.push(start..end);
            certain.push(start..first);
            for part in run.windows(2).map(|pair| pair[0]..pair[1]).chain(once(last..end)) {
                let is_near = part.end - part.start <= MAX_TRUSTED_DISTANCE;
                let is_certain = is_near || !has_any::<S>(program, part.clone(), &[Flow::Return]);
                match certain.last_mut().filter(|it| it.end == part.start) {
                    Some(before) if is_certain => before.end = part.end,
                    _ => certain.extend(is_certain.then_some(part)),
                }
            }
        }
    }
    certain.retain(|range| !range.is_empty());
    HaskellCode { ranges, rows: S::haskell_rules(program, &certain) }
}

/// Returns the groups of `marks` that are close enough together to be no chance.
fn runs(marks: &[u64]) -> impl Iterator<Item = &[u64]> {
    marks.chunk_by(|a, b| b - a <= MAX_DISTANCE).filter(|run| run.len() >= LEAST_MARKS)
}

/// Returns whether a linear sweep of `code` meets one of `flows`, or can't be finished. GHC's tables
/// are mostly zeros, so an instruction right after those doesn't count.
fn has_any<S: InstructionSet>(program: &Program, code: Range<u64>, flows: &[Flow]) -> bool {
    let mut address = code.start;
    while address < code.end {
        if !program.spend(1) {
            return true;
        }
        let mut is_in_table = false;
        for instruction in S::instructions(program, address).take_while(|i| i.ip() < code.end) {
            address = instruction.next_ip();
            if flows.contains(&instruction.flow())
                && !is_in_table
                && !is_tail::<S>(program, &instruction)
            {
                return true;
            }
            is_in_table = instruction.is_implausible();
        }
        address += S::INSTRUCTION_ALIGNMENT;
    }
    false
}

/// Returns whether `instruction` is more likely the last byte of a longer one, since a sweep loses
/// step in a table. On x86-64, `mov rbx, rax` ends with the byte of `ret`.
fn is_tail<S: InstructionSet>(program: &Program, instruction: &S::Instruction) -> bool {
    let longer = S::instructions(program, instruction.ip().wrapping_sub(2)).next();
    instruction.is_implausible()
        || (instruction.next_ip() - instruction.ip() == 1
            && longer.is_some_and(|longer| longer.next_ip() == instruction.next_ip()))
}

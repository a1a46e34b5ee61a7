//! Reads the targets of a `switch` or a computed `goto`.

use std::ops::Range;

use foldhash::HashSet;

use super::instruction_set::{Instruction, InstructionSet};
use super::value::Element;
use crate::synth::program::Program;

const MAX_TARGETS: u64 = 4096;
/// How far from the function's entry a target may be, if the function's end isn't known.
const MAX_SPAN: u64 = 256 << 10;

/// A linear sweep of the code around an indirect jump. A jump table often has a loose bounds check
/// or none, and then the sweep shows where the table ends.
#[derive(Default)]
pub struct NearbyCode {
    range: Range<u64>,
    instructions: HashSet<u64>,
    /// The addresses that the code mentions. Another table may start at any of them.
    mentioned: HashSet<u64>,
}

impl NearbyCode {
    pub fn targets<S: InstructionSet>(
        &mut self,
        program: &Program,
        entry: u64,
        jump: u64,
        of: Element,
    ) -> Vec<u64> {
        // A table of small entries needs a bound, since any bytes past its end would look like
        // targets.
        if (of.size < 8) != of.origin.is_some() || (of.size < 4 && of.last_index.is_none()) {
            return Vec::new();
        }
        if !self.range.contains(&jump) {
            *self = Self::sweep::<S>(program, entry, jump);
        }
        let count = of.last_index.map_or(MAX_TARGETS, |last| u64::from(last) + 1);
        let target = |index: u64| {
            let slot = of.array.checked_add(index * u64::from(of.size))?;
            if (index > 0 && self.mentioned.contains(&slot)) || !program.spend(1) {
                return None;
            }
            let target = match of.origin {
                Some(origin) => {
                    let offset = offset(program, slot, of)? << of.shift;
                    (of.array).wrapping_add_signed(offset.wrapping_add(origin.into()))
                }
                None => program.pointer(slot)?,
            };
            // A case may be in the function's cold part, but only a bounded table can be trusted
            // for that.
            let is_code = match self.range.contains(&target) {
                true => self.instructions.contains(&target),
                false => of.last_index.is_some() && !program.memory.code(target).is_empty(),
            };
            is_code.then_some(target)
        };
        let mut targets: Vec<u64> = (0..count).map_while(target).collect();
        targets.sort_unstable();
        targets.dedup();
        targets
    }

    fn sweep<S: InstructionSet>(program: &Program, entry: u64, jump: u64) -> Self {
        let between = program.between_boundaries(jump);
        let start = between.start.max(if entry <= jump { entry } else { 0 });
        let start = if jump - start < MAX_SPAN { start } else { jump };
        let range = start..between.end.min(start.saturating_add(MAX_SPAN));
        let mut sweep = Self::default();
        for instruction in S::instructions(program, start).take_while(|i| i.ip() < range.end) {
            sweep.instructions.insert(instruction.ip());
            sweep.mentioned.extend(S::mentioned_address(program, &instruction));
        }
        Self { range, ..sweep }
    }
}

pub fn offset(program: &Program, slot: u64, of: Element) -> Option<i64> {
    let memory = &program.memory;
    Some(match (of.size, of.is_signed) {
        (1, false) => u8::from_le_bytes(memory.data(slot)?).into(),
        (1, true) => i8::from_le_bytes(memory.data(slot)?).into(),
        (2, false) => u16::from_le_bytes(memory.data(slot)?).into(),
        (2, true) => i16::from_le_bytes(memory.data(slot)?).into(),
        (_, false) => u32::from_le_bytes(memory.data(slot)?).into(),
        (_, true) => i32::from_le_bytes(memory.data(slot)?).into(),
    })
}

//! The targets of a jump through a table: the cases of a `switch`, labels, or functions.

use super::body::Explorer;
use crate::synth::analysis::instruction_set::InstructionSet;
use crate::synth::analysis::jump_table::offset;
use crate::synth::analysis::value::Element;

const MAX_TARGETS: u64 = 4096;

impl<S: InstructionSet> Explorer<'_, S> {
    /// Reads the targets of a jump table. `is_own` says whether an address is known to belong to
    /// the function with the jump.
    pub(super) fn table_targets(
        &mut self,
        jump: u64,
        table: Element,
        is_own: impl Fn(u64) -> bool,
    ) -> Vec<u64> {
        let (program, extents) = (self.program, self.extents);
        let Some(function) = extents.around(jump) else { return Vec::new() };
        // A table of small entries needs a bound, since any bytes past its end would look like
        // targets.
        if (table.size < 8) != table.origin.is_some()
            || table.size < 4 && table.last_index.is_none()
        {
            return Vec::new();
        }
        // A linear sweep loses synchronisation in a table that lies among the instructions.
        let is_inline = function.contains(table.array);
        let (sweep, mut end) =
            (self.sweep(function), if is_inline { function.end } else { u64::MAX });
        let (mut targets, mut confirmed) = (Vec::new(), 0);
        for index in 0..table.last_index.map_or(MAX_TARGETS, |last| u64::from(last) + 1) {
            let slot = table.array.saturating_add(index * u64::from(table.size));
            // The bound may be loose or missing, so stop at an address that the code refers to,
            // where the next table starts.
            if slot >= end || index > 0 && sweep.mentioned.contains(&slot) || !program.spend(1) {
                break;
            }
            let target = match table.origin {
                Some(origin) => offset(program, slot, table).map(|offset| {
                    let offset = (offset << table.shift).wrapping_add(origin.into());
                    table.array.wrapping_add_signed(offset)
                }),
                None => program.pointer(slot),
            };
            let Some(target) = target else { break };
            let is_start = extents.is_start(target);
            let is_instruction = match extents.around(target) {
                Some(_) if is_inline && table.last_index.is_some() && function.contains(target) => {
                    !(table.array..=slot).contains(&target)
                }
                Some(other) => is_start || self.sweep(other).starts.contains(&target),
                None => is_start,
            };
            // Compilers point the cases that can't happen at the function's end.
            if target == function.end && !is_start {
                continue;
            } else if !is_instruction {
                break;
            }
            if is_inline && target > slot {
                end = end.min(target);
            }
            targets.push(target);
            // A case may be in a cold part, which looks like another function. It is kept only if a
            // later entry shows that the table continues.
            if is_start || is_own(target) || table.last_index.is_some() {
                confirmed = targets.len();
            }
        }
        targets.truncate(confirmed);
        // If the table is writable, the program may replace the functions in it.
        if self.is_variable(table.array) {
            targets.retain(|&target| !extents.is_start(target));
        }
        targets.sort_unstable();
        targets.dedup();
        targets
    }

    fn is_variable(&self, address: u64) -> bool {
        self.program.image.section(".data").is_some_and(|data| data.addresses().contains(&address))
    }
}

//! Finds the direct calls and jumps to a few addresses without decoding any code.

use std::ops::Range;

use crate::synth::analysis::References;
use crate::synth::program::Program;

/// Searches `code` for branches to `targets`, which is sorted. Short jumps count only if they come
/// from code that has CFI.
pub fn references(program: &Program, code: &[Range<u64>], targets: &[u64]) -> References {
    let mut found = References::default();
    let mut search = |start: u64, bytes: &[u8]| {
        for at in memchr::memchr3_iter(0xe8, 0xe9, 0x0f, bytes) {
            let (set, operand) = match bytes[at..] {
                [0xe8, ..] => (&mut found.called, at + 1),
                [0xe9, ..] => (&mut found.jumped_to, at + 1),
                [0x0f, 0x80..=0x8f, ..] => (&mut found.jumped_to, at + 2),
                _ => continue,
            };
            let Some(&offset) = bytes[operand..].first_chunk() else {
                continue;
            };
            let next = start + operand as u64 + 4;
            let target = next.wrapping_add_signed(i32::from_le_bytes(offset).into());
            if targets.binary_search(&target).is_ok() {
                set.insert(target);
            }
        }
    };
    for range in code {
        program.memory.scan(range.clone(), &mut search);
    }
    for &target in targets.iter().take_while(|_| program.spend(64)) {
        let is_jump = |offset: i8| {
            let jump = target.wrapping_add_signed(-i64::from(offset) - 2);
            matches!(program.memory.data(jump), Some([0xeb | 0x70..=0x7f, byte]) if byte as i8 == offset)
                && program.gap_at(jump).is_none()
        };
        if (i8::MIN..=i8::MAX).any(is_jump) {
            found.jumped_to.insert(target);
        }
    }
    found
}

//! Finds the references to a few addresses without decoding any code.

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

/// Searches `code` for a `lea` or `mov` that has CFI and takes the address of one of `targets`,
/// which is sorted.
pub fn taken_by_described_code(
    program: &Program,
    code: &[Range<u64>],
    targets: &[u64],
) -> Vec<u64> {
    // A constant is an address only in an executable that can't be moved.
    let is_fixed = program.image.headers.segments.first().is_some_and(|s| s.addresses().start > 0);
    let mut taken = Vec::new();
    let mut search = |start: u64, bytes: &[u8]| {
        for (at, window) in (start..).zip(bytes.windows(7)) {
            let word = |from: usize| i32::from_le_bytes([0, 1, 2, 3].map(|i| window[from + i]));
            let target = match *window {
                // `lea REGISTER, [rip+N]`
                [0x48 | 0x4c, 0x8d, operands, ..] if operands & 0xc7 == 0x05 => {
                    (at + 7).wrapping_add_signed(word(3).into())
                }
                // `mov REGISTER, N`, `mov [REGISTER], N` and `mov [REGISTER+OFFSET], N`
                [0xb8..=0xbf, ..] => word(1) as u64,
                [0xc7, 0x00..=0x07 | 0xc0..=0xc7, ..] => word(2) as u64,
                [0xc7, 0x40..=0x47, ..] => word(3) as u64,
                _ => continue,
            };
            let is_address = window[1] == 0x8d || is_fixed;
            if is_address && targets.binary_search(&target).is_ok() && program.gap_at(at).is_none()
            {
                taken.push(target);
            }
        }
    };
    for range in code {
        program.memory.scan(range.clone(), &mut search);
    }
    taken
}

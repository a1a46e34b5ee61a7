//! Ties a rule to the code that it came from, since a JIT reuses addresses with no system call.

use super::code::{CodeSource, LINE_BYTES};

/// The most lines of code that a guard covers besides the pc's own.
pub const OTHER_LINES: usize = 3;
/// The factor and the shift of [`mix`].
pub const MIX_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;
pub const MIX_SHIFT: u32 = 29;

/// Mixes a value into a hash. With either argument fixed it is a bijection.
pub fn mix(hash: u64, value: u64) -> u64 {
    let product = (hash ^ value).wrapping_mul(MIX_FACTOR);
    product ^ product >> MIX_SHIFT
}

/// A digest of the aligned lines of code that decide a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guard {
    /// How many lines each other line is from the pc's. The list ends at the first 0.
    pub lines: [i16; OTHER_LINES],
    /// All the lines' words, mixed in order into 0. The pc's line comes first.
    pub digest: u64,
}

impl Guard {
    /// Returns the guard of the line at `pc` and of `others`, or `None` if one can't be read.
    pub(super) fn new(code: &mut dyn CodeSource, pc: u64, others: &[u64]) -> Option<Self> {
        let distance = |&line: &u64| i16::try_from(line.wrapping_sub(pc / LINE_BYTES) as i64).ok();
        let mut distances = others.iter().rev().filter_map(distance).filter(|&it| it != 0);
        let lines = std::array::from_fn(|_| distances.next().unwrap_or(0));
        Some(Self { lines, digest: digest(code, pc, lines)? })
    }

    /// Returns whether the code is still as it was.
    pub(super) fn holds(&self, code: &mut dyn CodeSource, pc: u64) -> bool {
        digest(code, pc, self.lines) == Some(self.digest)
    }
}

fn digest(code: &mut dyn CodeSource, pc: u64, lines: [i16; OTHER_LINES]) -> Option<u64> {
    let mut distances = [0].into_iter().chain(lines.into_iter().take_while(|&it| it != 0));
    distances.try_fold(0, |hash, distance| {
        let number = (pc / LINE_BYTES).wrapping_add_signed(distance.into());
        let line = code.line(number.wrapping_mul(LINE_BYTES))?;
        Some(line.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).fold(hash, mix))
    })
}

/// The last few lines that a path has touched, by their numbers.
#[derive(Clone, Copy, Default)]
pub(super) struct RecentLines {
    numbers: [u64; OTHER_LINES + 1],
    len: usize,
    pub has_dropped_some: bool,
}

impl RecentLines {
    /// Adds the lines that hold the bytes from `start` up to `end`.
    pub fn add(&mut self, start: u64, end: u64) {
        for number in [start, end - 1].map(|address| address / LINE_BYTES) {
            if self.numbers().contains(&number) {
                continue;
            }
            if self.len == self.numbers.len() {
                self.numbers.rotate_left(1);
                (self.len, self.has_dropped_some) = (self.len - 1, true);
            }
            self.numbers[self.len] = number;
            self.len += 1;
        }
    }

    /// Returns the lines, oldest first.
    pub fn numbers(&self) -> &[u64] {
        &self.numbers[..self.len]
    }
}

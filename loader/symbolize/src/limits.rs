//! The limits that several readers share. `docs/reference/limits.md` lists them.

use std::borrow::Cow;
use std::collections::HashSet;
use std::io;

use crate::error::malformed;

/// A longer name or path is cut. Many entries can share the bytes of one.
pub(crate) const MAX_NAME_BYTES: usize = 64 << 10;
/// The largest perf map, jitdump or symbfile. These files are read whole.
const MAX_FILE_BYTES: u64 = 4 << 30;
/// The most bytes of names that are kept from one such file.
const MAX_HELD_BYTES: usize = 512 << 20;
/// Past its first [`FREE_BYTES`], a section may be this many times its compressed size. DWARF
/// shrinks about five times, and zeros many thousand.
const MAX_EXPANSION: u64 = 256;
const FREE_BYTES: u64 = 16 << 20;
/// One pass over DWARF may read this many times its size, from tables that its entries share.
const MAX_READINGS: u64 = 64;

/// As text, which ends in `…` if it was too long.
pub(crate) fn name(bytes: &[u8]) -> Cow<'_, str> {
    match bytes.split_at_checked(MAX_NAME_BYTES) {
        Some((start, [_, ..])) => format!("{}…", String::from_utf8_lossy(start)).into(),
        _ => String::from_utf8_lossy(bytes),
    }
}

pub(crate) fn check_file(bytes: u64) -> io::Result<()> {
    require(bytes <= MAX_FILE_BYTES, || format!("larger than {} GiB", MAX_FILE_BYTES >> 30))
}

pub(crate) fn check_held(bytes: usize) -> io::Result<()> {
    require(bytes <= MAX_HELD_BYTES, || format!("more than {} MiB of names", MAX_HELD_BYTES >> 20))
}

/// The most that so many bytes may stand for.
pub(crate) fn most_from(stored: u64) -> u64 {
    stored.saturating_mul(MAX_EXPANSION).saturating_add(FREE_BYTES)
}

pub(crate) fn check_expansion(stored: u64, expanded: u64) -> io::Result<()> {
    require(expanded <= most_from(stored), || {
        format!("it expands over {MAX_EXPANSION} times, as a bomb does")
    })
}

fn require(condition: bool, cause: impl FnOnce() -> String) -> io::Result<()> {
    if condition { Ok(()) } else { Err(malformed(cause())) }
}

/// The bytes that may still be read from tables that many entries can share.
pub(crate) struct Budget {
    left: u64,
    /// The device and inode of each file that has added to it.
    files: HashSet<(u64, u64)>,
}

impl Budget {
    /// For an input of this many bytes.
    pub fn of(bytes: u64) -> Self {
        let mut budget = Self { left: FREE_BYTES, files: HashSet::new() };
        budget.extend(bytes);
        budget
    }

    /// There is this much more input.
    pub fn extend(&mut self, bytes: u64) {
        self.left = self.left.saturating_add(bytes.saturating_mul(MAX_READINGS));
    }

    /// Extends the budget for input in another file, which counts once however many names it has.
    pub fn extend_once(&mut self, file: (u64, u64), bytes: u64) {
        if self.files.insert(file) {
            self.extend(bytes);
        }
    }

    pub fn spend(&mut self, work: usize) -> io::Result<()> {
        self.left = self.left.saturating_sub(work as u64);
        require(!self.is_spent(), || {
            "its entries refer to the same long table over and over".into()
        })
    }

    pub fn left(&self) -> usize {
        self.left.try_into().unwrap_or(usize::MAX)
    }

    pub fn is_spent(&self) -> bool {
        self.left == 0
    }
}

//! The limits that several of this crate's parsers share. Those on ELF itself are in
//! `ehbpf_elf::limits`, and `docs/reference/limits.md` lists both.

use std::collections::HashSet;
use std::io;

use crate::error::malformed;

/// The largest perf map, jitdump or symbfile. These files are read whole.
const MAX_FILE_BYTES: u64 = 4 << 30;
/// The most bytes of names that are kept in memory from one perf map, jitdump or symbfile.
const MAX_HELD_BYTES: usize = 512 << 20;
/// The bytes that a [`ReadBudget`] starts with, however small the input is.
const FREE_BYTES: u64 = 16 << 20;
/// How many bytes of shared tables one pass over DWARF may read, for each byte of input.
const MAX_READINGS: u64 = 64;

/// Fails if a file that is read whole is too large.
pub(crate) fn check_file(bytes: u64) -> io::Result<()> {
    require(bytes <= MAX_FILE_BYTES, || format!("larger than {} GiB", MAX_FILE_BYTES >> 30))
}

/// Fails if the names that are kept from one file take too much memory.
pub(crate) fn check_held(bytes: usize) -> io::Result<()> {
    require(bytes <= MAX_HELD_BYTES, || format!("more than {} MiB of names", MAX_HELD_BYTES >> 20))
}

fn require(condition: bool, cause: impl FnOnce() -> String) -> io::Result<()> {
    if condition { Ok(()) } else { Err(malformed(cause())) }
}

/// The number of bytes that may still be read from tables that many DWARF entries can share.
/// Without it, a small file could make us parse one long table for each of its entries.
pub(crate) struct ReadBudget {
    left: u64,
    /// The device and inode of each file whose size has been added to the budget.
    files: HashSet<(u64, u64)>,
}

impl ReadBudget {
    /// Returns the budget for an input of this many bytes.
    pub fn of(bytes: u64) -> Self {
        let mut budget = Self { left: FREE_BYTES, files: HashSet::new() };
        budget.extend(bytes);
        budget
    }

    /// Raises the budget for `bytes` more of input.
    pub fn extend(&mut self, bytes: u64) {
        self.left = self.left.saturating_add(bytes.saturating_mul(MAX_READINGS));
    }

    /// Raises the budget for `bytes` of input in another file. Each file counts only once, however
    /// many paths lead to it.
    pub fn extend_once(&mut self, file: (u64, u64), bytes: u64) {
        if self.files.insert(file) {
            self.extend(bytes);
        }
    }

    /// Deducts `work` bytes, and fails if that uses the budget up.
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

//! Reads ELF files that are untrusted and may change while they are read.

mod address;

pub use address::{ElfAddress, FileOffset};

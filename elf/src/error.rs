//! Why a file, or a part of it, can't be read.

use std::io;

use crate::ElfAddress;
use crate::limits::{MAX_EXPANSION, MAX_READ_BYTES};

/// What is wrong with the file. The caller adds the file's name, and the part that it was reading.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file doesn't start with ELF's magic number and a known class.
    #[error("not an ELF file")]
    NotElf,
    /// The file header, the program headers or the section headers can't be parsed.
    #[error("truncated or corrupt ELF file: {cause}")]
    BadHeaders {
        /// Which headers they are.
        part: &'static str,
        /// Whether they reach past the end of the file.
        is_truncated: bool,
        /// What the parser reported.
        cause: object::read::Error,
    },
    /// The file has more headers of some kind than the limit allows.
    #[error("it has more {what} than the limit of {limit}")]
    TooMany {
        /// What there are too many of.
        what: &'static str,
        /// The most that are allowed.
        limit: usize,
    },
    /// A read reaches past the end of the file, or of a section.
    #[error("truncated, or an offset is out of bounds")]
    OutOfBounds,
    /// A read is larger than [`MAX_READ_BYTES`].
    #[error("larger than {} GiB", MAX_READ_BYTES >> 30)]
    TooLarge,
    /// A compressed section claims a size that is out of proportion to its stored size.
    #[error("it expands over {MAX_EXPANSION} times when it is decompressed")]
    ExpandsTooMuch {
        /// The largest size that this section may claim.
        limit: u64,
    },
    /// No loadable segment has bytes in the file for this address.
    #[error("no segment holds address {0:#x}")]
    Unmapped(ElfAddress),
    /// The contents of a section or a table make no sense.
    #[error("{0}")]
    Corrupt(String),
    /// Reading from the input failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    pub(crate) fn corrupt(cause: impl ToString) -> Self {
        Self::Corrupt(cause.to_string())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error,
            other => io::Error::new(io::ErrorKind::InvalidData, other),
        }
    }
}

//! Converts the ELF reader's errors to the compiler's.

use ehbpf_elf::Error as ReadError;

use super::MAX_READ;
use crate::Error;

/// Converts an error that came from reading the part of the file that `what` names.
pub(super) fn reading(what: &'static str) -> impl Fn(ReadError) -> Error {
    move |error| match error {
        ReadError::NotElf => Error::NotElf,
        ReadError::BadHeaders { part, is_truncated: true, .. } => Error::Truncated(part),
        ReadError::BadHeaders { part, .. } => Error::Corrupt(part),
        ReadError::TooMany { what, limit } => Error::TooMany { what, limit },
        ReadError::OutOfBounds => Error::Truncated(what),
        ReadError::TooLarge => Error::TooLarge { what, limit: MAX_READ },
        ReadError::ExpandsTooMuch { limit } => Error::TooLarge { what, limit: limit.min(MAX_READ) },
        ReadError::Unmapped(_) | ReadError::Corrupt(_) => Error::Corrupt(what),
        ReadError::Io(error) => Error::Io(error),
    }
}

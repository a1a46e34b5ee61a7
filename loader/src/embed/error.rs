//! The error type of the public API.

use std::fmt;

/// A failure. Its message gives the causes, and the remedy where there is one.
pub struct Error(pub(super) anyhow::Error);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&crate::host::messages::describe(&self.0))
    }
}

/// This prints the same message as `Display`, since `Debug` is what a failed `main` prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

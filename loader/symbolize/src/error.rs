//! The error type, which also carries the warnings of operations that go on after a problem.

use std::io;
use std::path::{Path, PathBuf};

/// What went wrong, and in which file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {message}", path.display())]
pub struct Error {
    kind: ErrorKind,
    path: PathBuf,
    message: String,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The file does not exist.
    NotFound,
    /// The file could not be opened, read, written or downloaded.
    Io,
    /// The file is truncated, corrupt, past a limit, or of another format.
    Malformed,
    /// The file belongs to another build.
    Mismatch,
}

impl Error {
    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The file that the error is about.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn new(kind: ErrorKind, path: &Path, message: impl ToString) -> Self {
        Self { kind, path: path.to_owned(), message: message.to_string() }
    }

    pub(crate) fn io(path: &Path, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let kind = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => ErrorKind::NotFound,
            io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => ErrorKind::Malformed,
            _ => ErrorKind::Io,
        };
        Self::new(kind, path, error)
    }
}

/// Returns an I/O error for malformed input. [`Error::io`] later adds the file's name.
pub(crate) fn malformed(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

/// The warnings that the caller has yet to collect. Duplicates are dropped, and the total is
/// limited so that a hostile file can't use up memory with them.
#[derive(Default)]
pub(crate) struct WarningList {
    all: Vec<Error>,
    taken: usize,
}

impl WarningList {
    const LIMIT: usize = 32;

    pub fn push(&mut self, warning: Error) {
        if self.all.len() < Self::LIMIT && !self.all.contains(&warning) {
            self.all.push(warning);
        }
    }

    /// Returns the value of `result`. If it is an error, adds a warning that the part `what` of the
    /// file at `path` is skipped.
    pub fn check<T>(
        &mut self,
        path: &Path,
        what: &str,
        result: Result<T, impl Into<io::Error>>,
    ) -> Option<T> {
        let skip = |cause: io::Error| {
            let error = io::Error::new(cause.kind(), format!("skipping {what}: {cause}"));
            self.push(Error::io(path, error));
        };
        result.map_err(Into::into).map_err(skip).ok()
    }

    /// Returns the warnings that have been added since the last call.
    pub fn take(&mut self) -> Vec<Error> {
        let new = self.all[self.taken..].to_vec();
        self.taken = self.all.len();
        new
    }
}

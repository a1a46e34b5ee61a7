//! Why a file can't be compiled or an artifact read.

/// What is wrong with the input. The caller adds the file's name.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input doesn't start with ELF's magic number.
    #[error("not an ELF file")]
    NotElf,
    /// The ELF file is for a machine that isn't supported.
    #[error("built for {0}; only x86-64 and aarch64 are supported")]
    Machine(String),
    /// The ELF file is of a kind that is never mapped to run.
    #[error("{0}, not an executable or a shared library")]
    NotLoadable(&'static str),
    /// A part of the file lies past its end.
    #[error("truncated: the file ends before the end of its {0}")]
    Truncated(&'static str),
    /// A part of the file is malformed.
    #[error("corrupt {0}")]
    Corrupt(&'static str),
    /// The input is past a limit.
    #[error("its {what} is over the limit of {} MiB", limit >> 20)]
    #[non_exhaustive]
    TooLarge {
        /// The part that is too large.
        what: &'static str,
        /// The limit in bytes.
        limit: u64,
    },
    /// The input has more of something than a limit allows.
    #[error("it has more {what} than the limit of {limit}")]
    #[non_exhaustive]
    TooMany {
        /// What there are too many of.
        what: &'static str,
        /// The most that are allowed.
        limit: usize,
    },
    /// The input doesn't start with an artifact's magic number.
    #[error("not an artifact")]
    NotArtifact,
    /// The artifact uses this version of the format, which is newer than ours.
    #[error("a newer ehbpf wrote this artifact, in version {0} of the format")]
    NewerArtifact(u32),
    /// The compiler failed on good input.
    #[error("a bug in ehbpf: {0}")]
    Internal(String),
    /// Reading failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

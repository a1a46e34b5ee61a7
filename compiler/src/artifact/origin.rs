//! What an artifact was compiled from: the parts of the file that the compiler read, and their
//! hash.
//!
//! The compiler is deterministic, so any file with those parts would give the same artifact.
//! Hashing them again is much quicker than compiling, or than hashing the whole file.

use std::borrow::Cow;
use std::cell::RefCell;
use std::{fmt, io};

use foldhash::HashSet;
use sha2::{Digest as _, Sha256};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::elf::{Image, Input};

/// Parts are hashed in pieces that stay in the processor's cache.
const PIECE: u64 = 128 << 10;
const KEY_BYTES: u64 = 4096;

pub(super) type Digest = [u8; 32];

/// A quick hash of a binary's size and first page. It narrows down which artifacts can match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ArtifactKey(pub u64);

#[doc(hidden)]
impl ArtifactKey {
    pub fn of(elf: &dyn Input) -> io::Result<Self> {
        let size = elf.size()?;
        let start = elf.bytes_at(0, size.min(KEY_BYTES) as usize)?;
        let hash = Sha256::new().chain_update(size.to_le_bytes()).chain_update(start);
        Ok(Self::from_digest(hash.finalize().into()))
    }

    pub(super) fn from_digest([a, b, c, d, e, f, g, h, ..]: Digest) -> Self {
        Self(u64::from_be_bytes([a, b, c, d, e, f, g, h]))
    }
}

impl fmt::Display for ArtifactKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct ByteRange {
    offset: U64,
    len: U64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Origin {
    pub(super) key: ArtifactKey,
    /// The byte ranges that were read, in order of reading.
    pub(super) parts: Vec<ByteRange>,
    pub(super) digest: Digest,
    /// The digest of the debug file's `.debug_frame`, or zeros if there was none.
    pub(super) debug_digest: Digest,
}

impl Origin {
    pub(super) fn matches(
        &self,
        elf: &dyn Input,
        debug_file: Option<&dyn Input>,
    ) -> io::Result<bool> {
        if ArtifactKey::of(elf)? != self.key {
            return Ok(false);
        }
        let mut hash = Sha256::new();
        let size = elf.size()?;
        for part in &self.parts {
            let (start, end) =
                (part.offset.get(), part.offset.get().saturating_add(part.len.get()));
            if end > size {
                return Ok(false);
            }
            for offset in (start..end).step_by(PIECE as usize) {
                hash.update(elf.bytes_at(offset, PIECE.min(end - offset) as usize)?);
            }
        }
        // An artifact that was compiled with a debug file is still valid when that file is missing.
        let knows_enough = debug_digest(debug_file).is_none_or(|d| d == self.debug_digest);
        Ok(hash.finalize()[..] == self.digest && knows_enough)
    }
}

fn debug_digest(debug_file: Option<&dyn Input>) -> Option<Digest> {
    let image = Image::open(debug_file?).ok()?;
    let bytes = image.stored_data(image.debug_frame()?).ok()?;
    Some(Sha256::digest(bytes).into())
}

/// An input that hashes bytes as they are read. Hashing them afterwards would be wrong if the file
/// changed in between.
pub(crate) struct HashingInput<'a> {
    input: &'a dyn Input,
    size: u64,
    key: ArtifactKey,
    log: RefCell<ReadLog>,
}

#[derive(Default)]
struct ReadLog {
    parts: Vec<ByteRange>,
    seen: HashSet<(u64, usize)>,
    hash: Sha256,
    failure: Option<io::Error>,
}

impl<'a> HashingInput<'a> {
    pub fn new(input: &'a dyn Input) -> io::Result<Self> {
        Ok(Self {
            input,
            size: input.size()?,
            key: ArtifactKey::of(input)?,
            log: RefCell::default(),
        })
    }

    /// Returns what was read. Fails if any read failed, because the compiler itself ignores errors
    /// in optional parts.
    pub fn finish(&self, debug_file: Option<&dyn Input>) -> io::Result<Origin> {
        let log = self.log.take();
        if let Some(failure) = log.failure {
            return Err(failure);
        }
        Ok(Origin {
            key: self.key,
            parts: log.parts,
            digest: log.hash.finalize().into(),
            debug_digest: debug_digest(debug_file).unwrap_or_default(),
        })
    }
}

impl Input for HashingInput<'_> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.size)
    }

    fn bytes_at(&self, offset: u64, len: usize) -> io::Result<Cow<'_, [u8]>> {
        let mut log = self.log.borrow_mut();
        let bytes = self.input.bytes_at(offset, len).inspect_err(|error| {
            log.failure = Some(io::Error::new(error.kind(), error.to_string()));
        })?;
        if log.seen.insert((offset, len)) {
            log.parts.push(ByteRange { offset: offset.into(), len: (len as u64).into() });
            log.hash.update(&bytes);
        }
        Ok(bytes)
    }
}

//! Detects whether a file whose metadata has changed still has the same symbols and debug
//! information.
//!
//! A build ID can't show that: `objcopy` keeps it, and a linker accepts any that it is given.

use std::fs::File;
use std::hash::{BuildHasher, Hasher};
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, OnceLock, PoisonError};

use super::contents::{FileVersion, hasher};

/// A file with more than this in symbols and debug information gets no digest.
const MAX_BYTES: u64 = 512 << 20;
const STEP_BYTES: usize = 64 << 10;

/// A hash of the parts of a file that names are read from.
#[derive(Default)]
pub struct NameDigest {
    original: OnceLock<Option<u64>>,
    /// The version that was last compared with the original, and whether it had the same names.
    compared: Mutex<Option<(FileVersion, bool)>>,
}

impl NameDigest {
    /// Returns the digest, which the first call computes. It is discarded unless `is_intact` then
    /// confirms that the file had not been written to.
    pub(super) fn take(&self, file: &File, is_intact: impl FnOnce() -> bool) -> Option<u64> {
        *self.original.get_or_init(|| digest(file).filter(|_| is_intact()))
    }

    /// Returns whether the file, which is at version `now`, has its original names. Returns `None`
    /// if no digest of those was computed.
    pub(super) fn fits(&self, file: &File, now: FileVersion) -> Option<bool> {
        let original = (*self.original.get()?)?;
        let mut compared = self.compared.lock().unwrap_or_else(PoisonError::into_inner);
        compared.take_if(|(version, _)| *version != now);
        Some(compared.get_or_insert_with(|| (now, digest(file) == Some(original))).1)
    }
}

fn digest(file: &File) -> Option<u64> {
    let parts = ehbpf_symbolize::Binary::from_file(file.try_clone().ok()?, "").ok()?.name_sources();
    if parts.iter().map(|part| part.end - part.start).fold(0, u64::saturating_add) > MAX_BYTES {
        return None;
    }
    let (mut hasher, mut buffer) = (hasher().build_hasher(), vec![0; STEP_BYTES]);
    for part in parts {
        for offset in part.clone().step_by(STEP_BYTES) {
            let bytes = &mut buffer[..STEP_BYTES.min((part.end - offset) as usize)];
            file.read_exact_at(bytes, offset).ok()?;
            hasher.write_u64(offset);
            hasher.write(bytes);
        }
    }
    Some(hasher.finish())
}

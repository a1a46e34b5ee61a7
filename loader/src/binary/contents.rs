//! A binary's bytes, and whether they are still those that were mapped.

use std::borrow::Cow;
use std::fs::{File, Metadata};
use std::hash::BuildHasher;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use ehbpf_compiler::elf::Headers;
use ehbpf_elf::{Elf, Input, LoadSegments};
use ehbpf_fs::Root;
use foldhash::SharedSeed;
use foldhash::quality::SeedableRandomState;

use super::fingerprint::StatFingerprint;
use super::name_digest::NameDigest;
use super::{FileId, any_build_id};

pub enum BinaryContents {
    /// An open file. `root` is the root directory of the first process that mapped it and still
    /// existed when we looked.
    File {
        file: File,
        version: FileVersion,
        fingerprint: Option<StatFingerprint>,
        root: OnceLock<Root>,
        names: Box<NameDigest>,
    },
    Vdso(Vec<u8>),
}

/// A binary's bytes, for a reader that keeps them.
pub(super) struct SharedContents(pub Arc<BinaryContents>);

impl Input for SharedContents {
    fn size(&self) -> io::Result<u64> {
        self.0.input().size()
    }

    fn bytes_at(&self, offset: u64, len: usize) -> io::Result<Cow<'_, [u8]>> {
        self.0.input().bytes_at(offset, len)
    }
}

/// Identifies a file and the state of its contents: it changes when the file is written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileVersion {
    file: FileId,
    size: u64,
    modified: (i64, i64),
    /// The ctime, which also changes when the file gains or loses a link, or changes its mode.
    changed: (i64, i64),
    /// A hash of the first and last page, which hold the headers, the build ID and the end of the
    /// symbols. It detects an overwrite that preserves the mtime, as `cp -p` does.
    ends: u64,
}

impl FileVersion {
    pub fn size(self) -> u64 {
        self.size
    }

    pub(super) fn of(file: &File, metadata: &Metadata) -> Self {
        let mut pages = [[0; 4096]; 2];
        for (page, offset) in pages.iter_mut().zip([0, metadata.size().saturating_sub(4096)]) {
            // A page that can't be read stays zero, which matches no ELF file.
            let _ = file.read_at(page, offset);
        }
        Self {
            file: FileId::of(metadata),
            ends: hasher().hash_one(pages),
            size: metadata.size(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// Returns a hasher whose key is the same throughout a run, and unknown to whoever makes a file.
pub(super) fn hasher() -> SeedableRandomState {
    SeedableRandomState::with_seed(0, SharedSeed::global_random())
}

impl BinaryContents {
    /// Wraps an open file. `metadata` must have just been read from it.
    pub fn of_file(file: File, metadata: &Metadata) -> Self {
        let (fingerprint, version) =
            (StatFingerprint::of(&file, metadata), FileVersion::of(&file, metadata));
        Self::File { file, version, fingerprint, root: OnceLock::new(), names: Box::default() }
    }

    /// Reads the loadable segments, whatever architecture the binary is for.
    pub(super) fn load_segments(&self) -> Option<LoadSegments> {
        Some(Elf::parse(self.input()).ok()?.loads().clone())
    }

    pub fn input(&self) -> &dyn Input {
        match self {
            Self::File { file, .. } => file,
            Self::Vdso(image) => image,
        }
    }

    pub fn file(&self) -> Option<&File> {
        match self {
            Self::File { file, .. } => Some(file),
            Self::Vdso(_) => None,
        }
    }

    /// Stores the root directory that `find` returns, unless one is stored already.
    pub fn learn_root(&self, find: impl FnOnce() -> Option<Root>) {
        if let Self::File { root, .. } = self
            && root.get().is_none()
            && let Some(found) = find()
        {
            root.get_or_init(|| found);
        }
    }

    /// Opens the binary for the symbolizer, which reads its names and finds its debug file. `path`
    /// is the path that its process saw.
    pub fn open(&self, path: &Path) -> Result<ehbpf_symbolize::Binary> {
        Ok(match self {
            Self::File { file, root, .. } => {
                let root = root.get().cloned().unwrap_or_else(Root::unknown);
                ehbpf_symbolize::Binary::from_file(file.try_clone()?, path)?.in_root(&root)
            }
            Self::Vdso(image) => ehbpf_symbolize::Binary::from_bytes(image.clone(), path)?,
        })
    }

    /// Returns the file's current version, if that differs from the one that was mapped.
    fn later_version(&self) -> io::Result<Option<FileVersion>> {
        let Self::File { file, version, fingerprint, .. } = self else { return Ok(None) };
        let metadata = file.metadata()?;
        if fingerprint.is_some_and(|fingerprint| fingerprint.matches(&metadata)) {
            return Ok(None);
        }
        Ok(Some(FileVersion::of(file, &metadata)).filter(|now| now != version))
    }

    /// Returns whether both the file's contents and its metadata are unchanged.
    pub fn is_untouched(&self) -> bool {
        matches!(self.later_version(), Ok(None))
    }

    /// Returns whether the file still holds the bytes that were mapped.
    pub fn is_intact(&self) -> bool {
        let Self::File { file, version, names, .. } = self else { return true };
        // A writer can set the mtime back, and then only the name digest shows the change.
        let is_same = |now: FileVersion| {
            FileVersion { changed: version.changed, ..now } == *version
                && names.fits(file, now) != Some(false)
        };
        self.later_version().is_ok_and(|now| now.is_none_or(is_same))
    }

    /// Returns whether the file still has the symbols and debug information that it had when it was
    /// mapped. That can be so even if its mtime has changed, as after `touch`.
    pub fn keeps_names(&self) -> bool {
        let Self::File { file, version, names, .. } = self else { return true };
        let is_same = |now: FileVersion| {
            (now.size, now.ends) == (version.size, version.ends)
                && names.fits(file, now).unwrap_or(now.modified == version.modified)
        };
        self.later_version().is_ok_and(|now| now.is_none_or(is_same))
    }

    /// Returns a hash that two files share only if they have the same names. The first call reads
    /// the file, and should come early: [`Self::keeps_names`] can only use a hash from before any
    /// write.
    pub fn name_digest(&self) -> Option<u64> {
        let Self::File { file, names, .. } = self else { return None };
        names.take(file, || self.is_intact())
    }

    /// Returns whether the file has this build ID now. An empty `wanted` matches a file with none.
    pub fn has_build_id(&self, wanted: &[u8]) -> bool {
        let Self::File { file, .. } = self else { return false };
        Headers::read(file).is_ok_and(|now| any_build_id(&now).unwrap_or_default() == wanted)
    }
}

//! A binary's bytes, and whether they are still those that were mapped.

use std::fs::{File, Metadata};
use std::hash::BuildHasher;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::OnceLock;

use anyhow::Result;
use ehbpf_compiler::elf::Headers;
use ehbpf_symbolize::Root;
use foldhash::SharedSeed;
use foldhash::quality::SeedableRandomState;

use super::any_build_id;
use super::stamp::Stamp;
use crate::process::region::FileId;

pub enum Contents {
    /// `root` is that of the first process that mapped it and was still there to be asked.
    File {
        file: File,
        version: Version,
        stamp: Option<Stamp>,
        root: OnceLock<Root>,
    },
    Vdso(Vec<u8>),
}

/// Tells a file from any other, and from itself after a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Version {
    pub(super) file: FileId,
    size: u64,
    modified: (i64, i64),
    /// A hash of its first and last page, for a copy that brings its own time, as `cp -p` does.
    /// They hold the headers, the build ID and the end of the symbols.
    ends: u64,
}

impl Version {
    pub fn size(self) -> u64 {
        self.size
    }

    pub(super) fn of(file: &File, metadata: &Metadata) -> Self {
        let mut pages = [[0; 4096]; 2];
        for (page, offset) in pages.iter_mut().zip([0, metadata.size().saturating_sub(4096)]) {
            // What can't be read stays zero, and is no ELF file.
            let _ = file.read_at(page, offset);
        }
        Self {
            file: FileId::of(metadata),
            ends: hasher().hash_one(pages),
            size: metadata.size(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
        }
    }
}

/// The same throughout a run, and unknown to whoever makes a file.
pub(super) fn hasher() -> SeedableRandomState {
    SeedableRandomState::with_seed(0, SharedSeed::global_random())
}

impl Contents {
    /// Keeps the root that `find` gives, if it has none yet.
    pub(super) fn learn_root(&self, find: impl FnOnce() -> Option<Root>) {
        if let Self::File { root, .. } = self
            && root.get().is_none()
            && let Some(found) = find()
        {
            root.get_or_init(|| found);
        }
    }

    /// For its names and its debug file. `path` is where its process saw it.
    pub fn open(&self, path: &Path) -> Result<ehbpf_symbolize::Binary> {
        Ok(match self {
            Self::File { file, root, .. } => {
                let root = root.get().cloned().unwrap_or_else(Root::unknown);
                ehbpf_symbolize::Binary::from_file(file.try_clone()?, path)?.in_root(&root)
            }
            Self::Vdso(image) => ehbpf_symbolize::Binary::from_bytes(image.clone(), path)?,
        })
    }

    /// Whether it still holds what was mapped.
    pub fn is_intact(&self) -> bool {
        match self {
            Self::File { file, version, stamp, .. } => file.metadata().is_ok_and(|now| {
                stamp.is_some_and(|stamp| stamp.still_fits(&now))
                    || Version::of(file, &now) == *version
            }),
            Self::Vdso(_) => true,
        }
    }

    /// Whether its symbols are still those of the build that was mapped, as after `touch`.
    pub fn keeps_names(&self, build_id: &[u8]) -> bool {
        let Self::File { file, version, .. } = self else {
            return true;
        };
        let is_same_build = || {
            file.metadata().is_ok_and(|now| now.size() == version.size)
                && Headers::read(file).is_ok_and(|now| any_build_id(&now) == Some(build_id))
        };
        self.is_intact() || is_same_build()
    }
}

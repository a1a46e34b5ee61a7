//! The binaries that are open, found by their files' identities.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use ehbpf_compiler::Error;
use ehbpf_compiler::elf::Headers;
use ehbpf_elf::FileOffset;
use foldhash::HashMap;

use super::{BinaryContents, BinaryId, FileId, Lease, TargetBinary};
use crate::host::sys::monotonic_ns;

/// When more binaries than this are idle, the oldest are evicted early.
const MAX_IDLE: usize = 64;

#[derive(PartialEq, Eq, Hash)]
enum RegistryKey {
    File(FileId),
    /// A file that couldn't be opened. Nothing holds its inode open, so another file may reuse the
    /// number, and the path is part of the key too.
    Missing(FileId, PathBuf),
    /// A binary that can't be looked up by file id: a vDSO, or a file that has since been
    /// rewritten.
    Unlisted(BinaryId),
}

struct RegistryEntry {
    binary: Arc<TargetBinary>,
    /// How many sweeps in a row have found the binary with no lease.
    idle_sweeps: u32,
    /// When the file was last found intact, on the monotonic clock.
    checked: u64,
}

#[derive(Default)]
pub struct BinaryRegistry {
    entries: HashMap<RegistryKey, RegistryEntry>,
    /// Whether ELF files of other architectures count as binaries. They can be symbolized, but not
    /// unwound.
    accepts_foreign: bool,
}

impl BinaryRegistry {
    /// Returns a registry for a caller that only names addresses.
    pub fn of_any_architecture() -> Self {
        Self { accepts_foreign: true, ..Self::default() }
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn contains(&self, id: FileId) -> bool {
        self.entries.contains_key(&RegistryKey::File(id))
    }

    /// Returns the binary that this file was at `time`, if it is open and has not been rewritten.
    /// One check of the file serves for all earlier times.
    pub fn find(&mut self, id: FileId, time: u64) -> Option<Lease> {
        let entry = self.entries.get_mut(&RegistryKey::File(id))?;
        let is_checked = time < entry.checked;
        let mut check = || {
            entry.checked = monotonic_ns();
            entry.binary.contents.as_ref().is_some_and(|contents| contents.is_intact())
        };
        if is_checked || check() {
            entry.idle_sweeps = 0;
            return Some(Lease::new(entry.binary.clone()));
        }
        self.unlist(id);
        None
    }

    /// Makes the next look-up of this file open it again. Leases on the old binary stay valid.
    pub fn unlist(&mut self, id: FileId) {
        if let Some(entry) = self.entries.remove(&RegistryKey::File(id)) {
            self.entries.insert(RegistryKey::Unlisted(entry.binary.id), entry);
        }
    }

    /// Returns the binary of a file that has just been opened, or `None` if it is not an ELF file
    /// that we can use. `mapped_from` is the file offset of its mapping, if it is mapped.
    pub fn add(
        &mut self,
        file: File,
        metadata: &Metadata,
        path: PathBuf,
        mapped_from: Option<FileOffset>,
    ) -> Option<Lease> {
        let id = FileId::of(metadata);
        if let Some(known) = self.find(id, u64::MAX) {
            return Some(known);
        }
        let contents = BinaryContents::of_file(file, metadata);
        // A file that ends before its mapping starts is a truncated binary, not JIT code.
        let is_cut = mapped_from.is_some_and(|offset| metadata.size() <= offset.0);
        let headers = match Headers::read(contents.file()?) {
            Err(Error::NotElf) if is_cut => Err("it has been truncated".to_owned()),
            Err(Error::NotElf) => return None,
            // BPF marks the samples of a process of another architecture as incomplete, without
            // looking at its code.
            Err(Error::Machine(_)) if !self.accepts_foreign => return None,
            headers => headers.map_err(|error| error.to_string()),
        };
        Some(
            self.insert(RegistryKey::File(id), || TargetBinary::new(path, Some(contents), headers)),
        )
    }

    /// Returns a binary that stands for a file which couldn't be opened.
    pub fn add_missing(&mut self, id: FileId, path: PathBuf, cause: String) -> Lease {
        self.insert(RegistryKey::Missing(id, path.clone()), || TargetBinary::missing(path, cause))
    }

    /// Returns a new binary for a vDSO. `image` is a copy of its memory, or why there is none.
    pub fn add_vdso(&mut self, image: Result<Vec<u8>, String>) -> Lease {
        let binary = match image {
            Ok(image) => {
                let headers = Headers::read(&image.as_slice()).map_err(|error| error.to_string());
                TargetBinary::new("[vdso]".into(), Some(BinaryContents::Vdso(image)), headers)
            }
            Err(cause) => TargetBinary::missing("[vdso]".into(), cause),
        };
        self.insert(RegistryKey::Unlisted(binary.id), || binary)
    }

    fn insert(&mut self, key: RegistryKey, binary: impl FnOnce() -> TargetBinary) -> Lease {
        let new = || RegistryEntry { binary: Arc::new(binary()), idle_sweeps: 0, checked: 0 };
        Lease::new(self.entries.entry(key).or_insert_with(new).binary.clone())
    }

    /// Evicts the binaries that this many sweeps in a row have found with no lease, and returns
    /// them.
    pub fn sweep(&mut self, max_idle_sweeps: u32) -> Vec<BinaryId> {
        let counts = self.entries.values_mut().map(|entry| {
            entry.idle_sweeps = if entry.binary.is_leased() { 0 } else { entry.idle_sweeps + 1 };
            entry.idle_sweeps
        });
        let mut idle = Vec::from_iter(counts.filter(|&sweeps| sweeps > 0));
        idle.sort_unstable();
        let limit = idle.get(MAX_IDLE).map_or(max_idle_sweeps, |&it| it.min(max_idle_sweeps));
        let evicted = self.entries.extract_if(|_, entry| entry.idle_sweeps >= limit);
        evicted.map(|(_, entry)| entry.binary.id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lease_keeps_a_binary() {
        let mut binaries = BinaryRegistry::default();
        let id = FileId { device: 1, inode: 1 };
        let lease = binaries.add_missing(id, "lib".into(), String::new());
        let (copy, unleased) = (lease.clone(), lease.unleased());
        drop(lease);
        assert_eq!(binaries.sweep(1), []);
        drop(copy);
        assert_eq!(binaries.sweep(2), []);
        assert_eq!(binaries.sweep(2), [unleased.id]);
    }
}

//! Finds the binary that a mapping is of, among those that are open or by opening it.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use ehbpf_compiler::Error;
use ehbpf_compiler::elf::Headers;
use ehbpf_symbolize::Root;
use foldhash::HashMap;

use super::compile::Compiler;
use super::{Binary, BinaryId, Contents, open, outcome};
use crate::cache::Cache;
use crate::pace::Pace;
use crate::process::region::{FileId, Region};
use crate::process::{AddressSpace, Code, Mapping, procfs};

/// Past this many, idle binaries go before their time.
const MAX_IDLE: usize = 64;
/// Anonymous memory that the kernel backs with a file of its own.
const PSEUDO_FILES: [&[u8]; 3] = [b"/dev/zero", b"/SYSV", b"/anon_hugepage"];

#[derive(PartialEq, Eq, Hash)]
enum Key {
    File(FileId),
    /// A file that couldn't be opened. Its inode is not held, so the number may go to another file.
    Missing(FileId, PathBuf),
    Vdso,
    /// A binary whose file has been written to, and is another binary now.
    Outdated(BinaryId),
}

struct Entry {
    binary: Arc<Binary>,
    idle_sweeps: u32,
    /// When its file was last found intact, on the monotonic clock.
    checked: u64,
}

/// All that a record says of a file: its id, its inode's generation and its path.
type AliasKey = (FileId, Option<u64>, Vec<u8>);

struct Alias {
    /// As `stat` gives it.
    id: FileId,
    /// When it was last found to be the only file that fits its key, on the monotonic clock.
    checked: u64,
}

pub struct Binaries {
    entries: HashMap<Key, Entry>,
    /// On overlayfs and btrfs, records give a file another id than `stat` does, and not a unique
    /// one. This is for when a process is gone before its file could be opened.
    aliases: HashMap<AliasKey, Alias>,
    compiler: Compiler,
    pace: Pace,
    /// How many mappings of files have had each [`outcome`].
    pub outcomes: BTreeMap<&'static str, u64>,
}

impl Binaries {
    pub fn new(pace: Pace, cache: Arc<Cache>, debug_dirs: &[PathBuf]) -> Result<Self> {
        Ok(Self {
            entries: HashMap::default(),
            aliases: HashMap::default(),
            compiler: Compiler::new(pace, cache, debug_dirs)?,
            pace,
            outcomes: BTreeMap::new(),
        })
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    /// What thread `tid` mapped at `time`. `None` for the kernel's own page at the top of memory, and
    /// for its pages for uprobes, whose code has no frame pointer either.
    pub fn mapping(
        &mut self,
        tid: u32,
        time: u64,
        region: &Region,
        space: &AddressSpace,
    ) -> Option<Mapping> {
        let addresses = region.addresses.clone();
        if i64::try_from(addresses.end).is_err() || region.path.starts_with(b"[uprobes") {
            return None;
        }
        let binary = match region.file {
            None if region.is_vdso() => Some(self.vdso()),
            // It may still be empty, like a binary that was truncated.
            Some(_) if open::is_jitdump_marker(region) => None,
            Some(id) if !PSEUDO_FILES.iter().any(|name| region.path.starts_with(name)) => {
                let (binary, outcome) = self.file(tid, time, region, id);
                *self.outcomes.entry(outcome).or_default() += 1;
                binary.iter().for_each(|binary| binary.learn_root(|| open::known_root(tid)));
                binary
            }
            _ => None,
        };
        let code = binary.map_or(Code::Jit, |binary| {
            if self.pace == Pace::Eager {
                self.compile(&binary);
            }
            Code::Binary { bias: binary.bias(region, space), binary }
        });
        Some(Mapping { addresses, code })
    }

    /// `None` if it isn't ELF for this architecture.
    fn file(
        &mut self,
        tid: u32,
        time: u64,
        region: &Region,
        id: FileId,
    ) -> (Option<Arc<Binary>>, &'static str) {
        if let Some(known) = self.known(id, time) {
            return (Some(known), outcome::OPENED);
        }
        let key = || (id, region.inode_generation, region.path.clone());
        let opened = match open::through_process(tid, time, region, id) {
            Err(error) => match self.by_alias(&key(), time, region) {
                Ok(Some(known)) => return (Some(known), outcome::OPENED),
                Ok(None) => open::in_our_root(time, region, id).and_then(|file| file.ok_or(error)),
                Err(ambiguous) => Err(ambiguous),
            },
            opened => opened,
        };
        match opened {
            Ok((file, metadata)) => {
                let own_id = FileId::of(&metadata);
                if own_id != id {
                    self.aliases.insert(key(), Alias { id: own_id, checked: 0 });
                }
                let path = open::display_path(region, Some(&metadata));
                let binary = self.add(file, &metadata, path, Some(region.offset));
                let outcome = if binary.is_some() { outcome::OPENED } else { outcome::NOT_ELF };
                (binary, outcome)
            }
            Err(error) => {
                let path = open::display_path(region, None);
                let key = Key::Missing(id, path.clone());
                let missing = self.insert(key, || Binary::missing(path, error.to_string()));
                (Some(missing), outcome::of_failure(&error))
            }
        }
    }

    /// The binary that an earlier record with the same key turned out to be of.
    fn by_alias(
        &mut self,
        key: &AliasKey,
        time: u64,
        region: &Region,
    ) -> io::Result<Option<Arc<Binary>>> {
        let id = self.aliases.get(key).map(|alias| alias.id);
        let known = id.and_then(|id| self.known(id, time));
        let file = known.as_ref().and_then(|known| known.contents.as_ref()?.file());
        if let Some((file, alias)) = file.zip(self.aliases.get_mut(key))
            && time >= alias.checked
        {
            let now = crate::sys::monotonic_ns();
            open::require_unambiguous(file, region, key.0)?;
            alias.checked = now;
        }
        Ok(known)
    }

    fn add(
        &mut self,
        file: File,
        metadata: &Metadata,
        path: PathBuf,
        mapped_from: Option<u64>,
    ) -> Option<Arc<Binary>> {
        let id = FileId::of(metadata);
        if let Some(known) = self.known(id, u64::MAX) {
            return Some(known);
        }
        let contents = Contents::of_file(file, metadata);
        // A file that has shrunk below its mapping was no JIT's.
        let is_cut = mapped_from.is_some_and(|offset| metadata.size() <= offset);
        let headers = match Headers::read(contents.file()?) {
            Err(Error::NotElf) if is_cut => Err("it has been truncated".to_owned()),
            // BPF marks the samples of a foreign process without looking at its code.
            Err(Error::NotElf | Error::Machine(_)) => return None,
            headers => headers.map_err(|error| error.to_string()),
        };
        Some(self.insert(Key::File(id), || Binary::new(path, Some(contents), headers)))
    }

    /// The binary that this file was at `time`. One look at it does for all earlier records.
    fn known(&mut self, id: FileId, time: u64) -> Option<Arc<Binary>> {
        let entry = self.entries.get_mut(&Key::File(id))?;
        let is_checked = time < entry.checked;
        let mut check = || {
            entry.checked = crate::sys::monotonic_ns();
            entry.binary.contents.as_ref().is_some_and(|contents| contents.is_intact())
        };
        if is_checked || check() {
            entry.idle_sweeps = 0;
            return Some(entry.binary.clone());
        }
        let outdated = self.entries.remove(&Key::File(id))?;
        self.entries.insert(Key::Outdated(outdated.binary.id), outdated);
        None
    }

    /// Every process of our architecture has the same one as we do.
    fn vdso(&mut self) -> Arc<Binary> {
        let read = || {
            let region =
                procfs::regions(std::process::id()).ok()?.1.into_iter().find(Region::is_vdso)?;
            let image = crate::sys::memory::copy_own(region.addresses).ok()?;
            Some((Headers::read(&image.as_slice()).ok()?, image))
        };
        self.insert(Key::Vdso, || match read() {
            Some((headers, image)) => {
                Binary::new("[vdso]".into(), Some(Contents::Vdso(image)), Ok(headers))
            }
            None => Binary::missing("[vdso]".into(), "our own can't be read".to_owned()),
        })
    }

    fn insert(&mut self, key: Key, binary: impl FnOnce() -> Binary) -> Arc<Binary> {
        self.entries
            .entry(key)
            .or_insert_with(|| Entry { binary: Arc::new(binary()), idle_sweeps: 0, checked: 0 })
            .binary
            .clone()
    }

    /// Starts on a file that is about to be mapped.
    pub fn prepare(&mut self, path: PathBuf) {
        if let Ok(file) = Root::host().open_file(&path) {
            self.prepare_file(file, path.canonicalize().unwrap_or(path), Root::host());
        }
    }

    pub fn prepare_file(&mut self, file: File, path: PathBuf, root: Root) {
        let metadata = file.metadata().ok();
        if let Some(binary) = metadata.and_then(|metadata| self.add(file, &metadata, path, None)) {
            binary.learn_root(|| Some(root));
            self.compile(&binary);
        }
        let vdso = self.vdso();
        self.compile(&vdso);
    }

    /// Has it compiled in the background, once. It then comes out of [`Self::take_compiled`].
    pub fn compile(&mut self, binary: &Arc<Binary>) {
        self.compiler.request(binary);
    }

    /// The binaries whose compiling has ended since the last call.
    pub fn take_compiled(&mut self) -> Vec<Arc<Binary>> {
        self.compiler.take_finished()
    }

    /// About artifacts and the cache.
    pub fn take_warnings(&self) -> Vec<String> {
        self.compiler.cache.take_warnings()
    }

    /// None of them is let go while it is held.
    pub fn all(&self) -> Vec<Arc<Binary>> {
        self.entries.values().map(|entry| entry.binary.clone()).collect()
    }

    pub fn is_compiling(&self) -> bool {
        self.compiling() > 0
    }

    /// How many tables are being compiled, or wait their turn.
    pub fn compiling(&self) -> usize {
        self.compiler.unfinished()
    }

    /// Readable when [`Self::take_compiled`] has something.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.compiler.descriptor()
    }

    /// Lets go of binaries that nothing has used for a while.
    pub fn sweep(&mut self) -> Vec<BinaryId> {
        let (mut idle, usual) = (self.count_idle_sweep(), self.pace.idle_sweeps());
        idle.sort_unstable();
        self.evict(idle.get(MAX_IDLE).map_or(usual, |&sweeps| sweeps.min(usual)))
    }

    /// Lets go of all that nothing uses now.
    pub fn evict_unused(&mut self) -> Vec<BinaryId> {
        self.count_idle_sweep();
        self.evict(1)
    }

    /// Gives the count of each that is idle.
    fn count_idle_sweep(&mut self) -> Vec<u32> {
        let counts = self.entries.values_mut().map(|entry| {
            let is_idle = Arc::strong_count(&entry.binary) == 1;
            entry.idle_sweeps = if is_idle { entry.idle_sweeps + 1 } else { 0 };
            entry.idle_sweeps
        });
        counts.filter(|&sweeps| sweeps > 0).collect()
    }

    fn evict(&mut self, limit: u32) -> Vec<BinaryId> {
        let evicted: Vec<_> = self
            .entries
            .extract_if(|_, entry| entry.idle_sweeps >= limit)
            .map(|(_, entry)| entry.binary.id)
            .collect();
        self.compiler.forget(&evicted);
        self.aliases.retain(|_, alias| self.entries.contains_key(&Key::File(alias.id)));
        evicted
    }
}

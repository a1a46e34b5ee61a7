//! Caches the symbolizers of the binaries in recent profiles. Opening one costs more than naming a
//! whole interval's frames with it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ehbpf_symbolize::{Options, Symbolizer};
use foldhash::HashMap;

use crate::binary::{BinaryContents, FileVersion};
use crate::host::Warnings;
use crate::profile::Module;

/// The most symbolizers to keep. Each holds a few files open, which may have been deleted.
const MAX_KEPT: usize = 256;
const MAX_IDLE: Duration = Duration::from_mins(10);
/// When memory is short, a symbolizer that has been idle for this long is evicted before any other
/// loses its debug information.
const SPARE_AFTER: Duration = Duration::from_mins(2);
/// A symbolizer loses its debug information only if that saves more than one part in this many of
/// the memory limit.
const WORTHWHILE_SHARE: u64 = 64;

#[derive(Default)]
pub struct SymbolizerCache(HashMap<SymbolizerKey, CachedSymbolizer>);

#[derive(Clone, PartialEq, Eq, Hash)]
enum SymbolizerKey {
    /// Identical copies of a library, as in several containers, share this key. It includes the
    /// name digest, since files with one build ID can differ in their names.
    Build {
        id: Vec<u8>,
        size: u64,
        names: u64,
    },
    File(FileVersion),
    Vdso,
}

struct CachedSymbolizer {
    /// This is `None` from when its debug information is dropped until its next use.
    symbolizer: Option<Symbolizer>,
    contents: Arc<BinaryContents>,
    path: PathBuf,
    bytes: u64,
    used: Instant,
    /// Whether only the binary's symbols are read, because its debug information took too much
    /// memory.
    is_symbols_only: bool,
}

/// A symbolizer that has been taken out of the cache.
pub struct Borrowed {
    pub symbolizer: Symbolizer,
    key: SymbolizerKey,
    cached: CachedSymbolizer,
}

impl Borrowed {
    /// Returns the file that the symbolizer reads. It may be another copy than the module's own.
    pub fn contents(&self) -> &BinaryContents {
        &self.cached.contents
    }
}

impl SymbolizerCache {
    /// Takes out the symbolizer for a module's file, or opens one. Returns `None` if the file can't
    /// be read or has been overwritten.
    pub fn take(
        &mut self,
        module: &Module,
        contents: &Arc<BinaryContents>,
        options: &Options,
    ) -> Option<Borrowed> {
        let Module { build_id, path, .. } = module;
        let key = match **contents {
            BinaryContents::File { version, .. } => match contents.name_digest() {
                Some(names) if !build_id.is_empty() => {
                    SymbolizerKey::Build { id: build_id.clone(), size: version.size(), names }
                }
                _ => SymbolizerKey::File(version),
            },
            BinaryContents::Vdso(_) => SymbolizerKey::Vdso,
        };
        let new = || CachedSymbolizer {
            symbolizer: None,
            contents: contents.clone(),
            path: path.clone(),
            bytes: 0,
            used: Instant::now(),
            is_symbols_only: false,
        };
        let cached = self.0.remove(&key).filter(|cached| cached.contents.keeps_names());
        let mut cached = cached.or_else(|| contents.keeps_names().then(new))?;
        let symbolizer = cached.symbolizer.take().or_else(|| cached.open(options))?;
        Some(Borrowed { symbolizer, key, cached })
    }

    pub fn put_back(&mut self, Borrowed { mut symbolizer, key, cached }: Borrowed) {
        symbolizer.compact();
        let (bytes, symbolizer) = (symbolizer.held_bytes() as u64, Some(symbolizer));
        self.0.insert(key, CachedSymbolizer { symbolizer, bytes, used: Instant::now(), ..cached });
    }

    pub fn bytes(&self) -> u64 {
        self.0.values().map(|cached| cached.bytes).sum()
    }

    /// Frees memory until at most `bytes` are kept. It warns of each binary that loses its inlined
    /// frames and lines.
    pub fn shrink_to(&mut self, bytes: u64, warnings: &Warnings) {
        while self.bytes() > bytes || self.0.len() > MAX_KEPT {
            let oldest = self.0.iter().min_by_key(|(_, cached)| cached.used);
            let Some((oldest, used)) = oldest.map(|(key, cached)| (key.clone(), cached.used))
            else {
                break;
            };
            let is_spare = self.0.len() > MAX_KEPT || used.elapsed() > SPARE_AFTER;
            // A symbolizer that is in use is reduced to symbols, since evicting it would mean
            // opening it again for every profile.
            let reducible = self
                .0
                .values_mut()
                .filter(|cached| !is_spare && cached.saving() > bytes / WORTHWHILE_SHARE);
            match reducible.max_by_key(|cached| cached.saving()) {
                Some(cached) => {
                    (cached.symbolizer, cached.bytes, cached.is_symbols_only) = (None, 0, true);
                    warnings.add(format!(
                        "{} is named without inlined frames and lines from now on, to save \
                         memory; raise --max-name-memory",
                        cached.path.display()
                    ));
                }
                None => drop(self.0.remove(&oldest)),
            }
        }
    }

    pub fn forget_idle(&mut self) {
        self.0.retain(|_, cached| cached.used.elapsed() < MAX_IDLE);
    }
}

impl CachedSymbolizer {
    fn open(&self, options: &Options) -> Option<Symbolizer> {
        let binary = self.contents.open(&self.path).ok()?;
        let mut options = options.clone();
        options.inlines &= !self.is_symbols_only;
        Some(Symbolizer::new(binary, &options))
    }

    /// Returns how many bytes it would save to drop the debug information.
    fn saving(&self) -> u64 {
        let whole = self.symbolizer.as_ref().filter(|_| !self.is_symbols_only);
        whole.map_or(0, Symbolizer::debug_bytes) as u64
    }
}

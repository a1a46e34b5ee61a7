//! The symbolizers of the binaries that recent profiles had. Opening one costs more than naming a
//! whole interval with it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ehbpf_symbolize::Symbolizer;
use foldhash::HashMap;

use crate::binary::{Contents, Version};
use crate::profile::{Module, ModuleId, Namer, Profile, code_segment};

/// Each holds a few files open, which may have been deleted.
const MAX_KEPT: usize = 256;
const MAX_IDLE: Duration = Duration::from_mins(10);
/// When memory is short, one that has been idle for this long goes before another is cut down.
const SPARE_AFTER: Duration = Duration::from_mins(2);
/// Nothing is cut down to save less than this share of the memory.
const WORTHWHILE_SHARE: u64 = 64;

#[derive(Default)]
pub struct Symbolizers(HashMap<Key, Kept>);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    /// Containers each have a copy of one library. Files of one build ID can differ in their names.
    Build {
        id: Vec<u8>,
        size: u64,
        names: u64,
    },
    File(Version),
    Vdso,
}

struct Kept {
    /// `None` from when it is cut down until its next use.
    symbolizer: Option<Symbolizer>,
    contents: Arc<Contents>,
    path: PathBuf,
    bytes: u64,
    used: Instant,
    /// The binary's debug information took too much memory, so only its symbols are read.
    is_cut_down: bool,
}

impl Symbolizers {
    /// Says whether the file could be read.
    pub fn name(
        &mut self,
        namer: &mut Namer,
        profile: &mut Profile,
        module: ModuleId,
        contents: &Arc<Contents>,
    ) -> bool {
        let Module { build_id, path, .. } = &profile[module];
        let key = match **contents {
            Contents::File { version, .. } => match contents.name_digest() {
                Some(names) if !build_id.is_empty() => {
                    Key::Build { id: build_id.clone(), size: version.size(), names }
                }
                _ => Key::File(version),
            },
            Contents::Vdso(_) => Key::Vdso,
        };
        let new = || Kept {
            symbolizer: None,
            contents: contents.clone(),
            path: path.clone(),
            bytes: 0,
            used: Instant::now(),
            is_cut_down: false,
        };
        let kept = self.0.remove(&key).filter(|kept| kept.contents.keeps_names());
        let Some(mut kept) = kept.or_else(|| contents.keeps_names().then(new)) else {
            return false;
        };
        let Some(mut symbolizer) = kept.symbolizer.take().or_else(|| kept.open(namer)) else {
            return false;
        };
        if let Contents::File { file, .. } = &*kept.contents {
            profile.module_mut(module).code = code_segment(file);
        }
        namer.name_with(profile, module, &mut symbolizer);
        // It may have been written to while it was being read.
        if !kept.contents.keeps_names() {
            profile.clear_names(module);
            return false;
        }
        symbolizer.compact();
        let (bytes, symbolizer) = (symbolizer.held_bytes() as u64, Some(symbolizer));
        self.0.insert(key, Kept { symbolizer, bytes, used: Instant::now(), ..kept });
        true
    }

    pub fn bytes(&self) -> u64 {
        self.0.values().map(|kept| kept.bytes).sum()
    }

    /// Gives a warning for each binary whose names will tell less from now on.
    pub fn shrink_to(&mut self, bytes: u64) -> Vec<String> {
        let mut warnings = Vec::new();
        while self.bytes() > bytes || self.0.len() > MAX_KEPT {
            let oldest = self.0.iter().min_by_key(|(_, kept)| kept.used);
            let Some((oldest, used)) = oldest.map(|(key, kept)| (key.clone(), kept.used)) else {
                break;
            };
            let is_spare = self.0.len() > MAX_KEPT || used.elapsed() > SPARE_AFTER;
            // To close one that is in use would mean opening it again for every profile.
            let reducible = self
                .0
                .values_mut()
                .filter(|kept| !is_spare && kept.saving() > bytes / WORTHWHILE_SHARE);
            match reducible.max_by_key(|kept| kept.saving()) {
                Some(kept) => {
                    (kept.symbolizer, kept.bytes, kept.is_cut_down) = (None, 0, true);
                    warnings.push(format!(
                        "{} is named without inlined frames and lines from now on, to save \
                         memory; raise --max-name-memory",
                        kept.path.display()
                    ));
                }
                None => drop(self.0.remove(&oldest)),
            }
        }
        warnings
    }

    pub fn forget_idle(&mut self) {
        self.0.retain(|_, kept| kept.used.elapsed() < MAX_IDLE);
    }
}

impl Kept {
    fn open(&self, namer: &Namer) -> Option<Symbolizer> {
        let binary = self.contents.open(&self.path).ok()?;
        let mut options = namer.options().clone();
        options.inlines &= !self.is_cut_down;
        Some(Symbolizer::new(binary, &options))
    }

    /// What it would save to cut it down.
    fn saving(&self) -> u64 {
        let whole = self.symbolizer.as_ref().filter(|_| !self.is_cut_down);
        whole.map_or(0, Symbolizer::debug_bytes) as u64
    }
}

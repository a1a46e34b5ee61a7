//! Names the profile of each interval, away from the thread that reads the rings.

use std::sync::Arc;

use foldhash::HashMap;

use super::Modules;
use super::symbolizers::Symbolizers;
use crate::binary::Contents;
use crate::process::jit::{Edition, Jit, JitNames};
use crate::profile::{ModuleId, Namer, Profile};

/// The share of the memory for names that those of JIT code may keep from one profile to the next.
const JIT_SHARE: u64 = 4;

/// A profile, and the open files that its names are in.
pub struct Unnamed {
    pub profile: Profile,
    files: Vec<(ModuleId, Arc<Contents>)>,
    jits: Vec<(ModuleId, Jit)>,
    kernel: Option<ModuleId>,
    pub warnings: Vec<String>,
}

impl Modules {
    /// Forgets every module, for the next profile has none of them yet.
    pub(in crate::sample) fn cut(&mut self, profile: Profile) -> Unnamed {
        self.by_binary.clear();
        self.by_version.clear();
        self.unknown = None;
        // A snapshot that waited long for a table brings back a process that has been forgotten.
        self.jits
            .retain(|pid, _| self.sampled_jits.contains_key(pid) || crate::process::exists(*pid));
        let sampled = self.sampled_jits.drain().filter_map(|(pid, module)| {
            let jit = self.jits.get_mut(&pid)?;
            jit.look_for_map();
            Some((module, jit.duplicate()))
        });
        Unnamed {
            profile,
            jits: sampled.collect(),
            files: self.held.drain(..).collect(),
            kernel: self.kernel.take(),
            warnings: [std::mem::take(&mut self.warnings), self.namer.take_file_warnings()]
                .concat(),
        }
    }
}

/// Keeps what it has read for one profile to name the next, in bounded memory.
pub struct IntervalNamer {
    modules: Modules,
    symbolizers: Symbolizers,
    jits: HashMap<Edition, JitNames>,
    max_bytes: u64,
}

impl IntervalNamer {
    pub fn new(mut namer: Namer, max_bytes: u64) -> Self {
        namer.is_continuous = true;
        Self {
            modules: Modules::new(namer),
            symbolizers: Symbolizers::default(),
            jits: HashMap::default(),
            max_bytes,
        }
    }

    /// Gives the warnings too.
    pub fn name(&mut self, unnamed: Unnamed) -> (Profile, Vec<String>) {
        let Unnamed { mut profile, files, jits, kernel, mut warnings } = unnamed;
        self.name_jits(&mut profile, jits, &mut warnings);
        let room = self.max_bytes - self.jit_bytes();
        for (module, contents) in files {
            if !self.symbolizers.name(&mut self.modules.namer, &mut profile, module, &contents) {
                // This says why not.
                self.modules.name(&mut profile, module, &contents);
            }
            warnings.extend(self.symbolizers.shrink_to(room));
        }
        self.symbolizers.forget_idle();
        if let Some(module) = kernel {
            warnings.extend(self.modules.name_kernel(&mut profile, module).err());
        }
        warnings.append(&mut self.modules.warnings);
        warnings.extend(self.modules.namer.take_file_warnings());
        (profile, warnings)
    }

    /// About how much it keeps.
    pub fn bytes(&self) -> u64 {
        self.symbolizers.bytes() + self.jit_bytes()
    }

    fn jit_bytes(&self) -> u64 {
        self.jits.keys().map(Edition::bytes).sum()
    }

    /// A runtime's files are read again only once they have changed.
    fn name_jits(
        &mut self,
        profile: &mut Profile,
        jits: Vec<(ModuleId, Jit)>,
        warnings: &mut Vec<String>,
    ) {
        let mut before = std::mem::take(&mut self.jits);
        for (module, jit) in jits {
            let edition = jit.edition();
            let names = before.remove(&edition).unwrap_or_else(|| jit.read(warnings));
            self.modules.namer.name_jit(profile, module, |at, time| names.lookup(at, time));
            let bytes = edition.bytes();
            if bytes > 0 && bytes.saturating_add(self.jit_bytes()) <= self.max_bytes / JIT_SHARE {
                self.jits.insert(edition, names);
            }
        }
    }
}

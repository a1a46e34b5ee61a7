//! Gives each frame a location in a module of the profile, and holds the files that will name it.

use std::collections::VecDeque;
use std::hash::Hash;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::runtimes::RuntimeModules;
use super::{NameSource, Retired};
use crate::binary::{BinaryContents, BinaryId, FileVersion, TargetBinary};
use crate::process::{JitFiles, RuntimeAddress, StackFrame};
use crate::profile::{
    LocationId, Module, ModuleId, ModuleKind, NO_ADDRESS, Profile, is_kernel_address,
};

/// A module is named once, when all its locations are known, so its file is held open until the
/// profile ends. When more than this many files are open only for that, the oldest are *retired*:
/// named early, and closed.
const MAX_IDLE_FILES: usize = 128;

/// A process's JIT functions are forgotten when this many addresses have one.
const MAX_JIT_ADDRESSES: usize = 1 << 16;

#[derive(Default)]
pub struct Modules {
    by_binary: HashMap<BinaryId, ModuleId>,
    /// Finds the existing module of a binary that was evicted and then opened again.
    by_version: HashMap<FileVersion, ModuleId>,
    /// The file of each module, oldest first.
    files: VecDeque<(ModuleId, Arc<BinaryContents>)>,
    /// The files of each process that has JIT code, by pid.
    jit_files: HashMap<u32, JitFiles>,
    /// The module of each process that has a JIT frame in the profile, by pid.
    jit_modules: HashMap<u32, KeyedModule<(RuntimeAddress, Option<u64>)>>,
    /// The start of the function around each JIT address, where that is known, by pid.
    jit_functions: HashMap<u32, HashMap<RuntimeAddress, RuntimeAddress>>,
    runtimes: RuntimeModules,
    kernel: Option<KeyedModule<RuntimeAddress>>,
    unknown: Option<ModuleId>,
}

/// A module whose locations are told apart by a key that the profile doesn't hold.
struct KeyedModule<K> {
    id: ModuleId,
    locations: HashMap<K, LocationId>,
}

impl<K: Hash + Eq> KeyedModule<K> {
    fn new(profile: &mut Profile, module: Module) -> Self {
        Self { id: profile.add_module(module), locations: HashMap::default() }
    }

    fn location(&mut self, profile: &mut Profile, key: K, address: u64) -> LocationId {
        *self.locations.entry(key).or_insert_with(|| profile.add_location(self.id, address))
    }

    /// Returns the keys in the order of the module's locations.
    fn into_keys(self) -> impl Iterator<Item = K> {
        let mut locations = Vec::from_iter(self.locations);
        locations.sort_unstable_by_key(|&(_, location)| location);
        locations.into_iter().map(|(key, _)| key)
    }
}

impl Modules {
    /// Returns the location of a frame that process `pid` had at `time`.
    pub fn locate(
        &mut self,
        profile: &mut Profile,
        frame: StackFrame<'_>,
        pid: u32,
        time: u64,
    ) -> LocationId {
        match frame {
            StackFrame::Native { binary, address } => {
                let module = self.module_of(profile, binary);
                profile.location(module, address.0)
            }
            StackFrame::Jit(address) => {
                let time = self.jit_files(pid).has_dump().then_some(time);
                let add = || KeyedModule::new(profile, Module::jit(pid));
                let module = self.jit_modules.entry(pid).or_insert_with(add);
                let location = module.location(profile, (address, time), address.0);
                if let Some(start) = self.jit_functions.get(&pid).and_then(|it| it.get(&address)) {
                    profile.names_mut(location).function_start = Some(start.0);
                }
                location
            }
            StackFrame::Interpreted(frame) => self.runtimes.locate(profile, frame),
            StackFrame::Kernel(address) => {
                let add = || KeyedModule::new(profile, Module::kernel(&[]));
                self.kernel.get_or_insert_with(add).location(profile, address, NO_ADDRESS)
            }
            StackFrame::Unknown(RuntimeAddress(address)) => {
                let add = || profile.add_module(Module::new(ModuleKind::Foreign, "[unknown]", &[]));
                let module = *self.unknown.get_or_insert_with(add);
                // A broken stack may hold a pointer that the kernel has leaked to the process.
                profile
                    .location(module, if is_kernel_address(address) { NO_ADDRESS } else { address })
            }
        }
    }

    fn module_of(&mut self, profile: &mut Profile, binary: &TargetBinary) -> ModuleId {
        *self.by_binary.entry(binary.id).or_insert_with(|| {
            let mut add = |module| {
                let module = profile.add_module(module);
                self.files.extend(binary.contents.clone().map(|contents| (module, contents)));
                module
            };
            let file = Module::file(&binary.path, binary.build_id());
            match binary.contents.as_deref() {
                Some(BinaryContents::File { version, .. }) => {
                    *self.by_version.entry(*version).or_insert_with(|| add(file))
                }
                Some(BinaryContents::Vdso(_)) => add(Module::vdso(binary.build_id())),
                None => add(file),
            }
        })
    }

    pub fn jit_files(&mut self, pid: u32) -> &mut JitFiles {
        self.jit_files.entry(pid).or_insert_with(|| JitFiles::open(pid))
    }

    pub fn add_jit_function(&mut self, pid: u32, address: RuntimeAddress, start: RuntimeAddress) {
        let functions = self.jit_functions.entry(pid).or_default();
        if functions.len() == MAX_JIT_ADDRESSES {
            functions.clear();
        }
        functions.insert(address, start);
    }

    /// Retires the JIT code of a program that has ended. The next program with its pid may
    /// overwrite its perf map.
    pub fn end_program(&mut self, profile: &Profile, pid: u32) -> Option<Retired> {
        self.jit_functions.remove(&pid);
        let (mut files, module) = (self.jit_files.remove(&pid)?, self.jit_modules.remove(&pid)?);
        Some(Retired::new(profile, module.id, jit_source(&mut files, module)))
    }

    /// Forgets the evicted binaries, and retires the oldest idle files if there are too many.
    pub fn sweep(&mut self, profile: &Profile, evicted: &[BinaryId]) -> Vec<Retired> {
        let sampled =
            self.jit_files.iter_mut().filter(|(pid, _)| self.jit_modules.contains_key(pid));
        sampled.for_each(|(_, files)| files.look_for_map());
        if evicted.is_empty() {
            return Vec::new();
        }
        for binary in evicted {
            self.by_binary.remove(binary);
        }
        let in_use: HashSet<ModuleId> = self.by_binary.values().copied().collect();
        let idle = self.files.iter().filter(|(module, _)| !in_use.contains(module)).count();
        let mut retired = Vec::new();
        for (module, contents) in std::mem::take(&mut self.files) {
            if idle - retired.len() <= MAX_IDLE_FILES || in_use.contains(&module) {
                self.files.push_back((module, contents));
                continue;
            }
            if let BinaryContents::File { version, .. } = &*contents {
                self.by_version.remove(version);
            }
            retired.push(Retired::new(profile, module, NameSource::File(contents)));
        }
        retired
    }

    /// Returns the source of each module's names, and forgets the modules, so that the next profile
    /// starts with none.
    pub fn take_sources(&mut self) -> Vec<(ModuleId, NameSource)> {
        let Self { files, mut jit_files, jit_modules, jit_functions, kernel, .. } =
            std::mem::take(self);
        let jits = jit_modules.into_iter().filter_map(|(pid, module)| {
            Some((module.id, jit_source(jit_files.get_mut(&pid)?, module)))
        });
        let files = files.into_iter().map(|(module, file)| (module, NameSource::File(file)));
        let kernel =
            kernel.map(|it| (it.id, NameSource::Kernel { addresses: it.into_keys().collect() }));
        let sources = jits.chain(files).chain(kernel).collect();
        (self.jit_files, self.jit_functions) = (jit_files, jit_functions);
        sources
    }
}

fn jit_source(
    files: &mut JitFiles,
    module: KeyedModule<(RuntimeAddress, Option<u64>)>,
) -> NameSource {
    files.look_for_map();
    NameSource::Jit {
        files: files.clone(),
        times: module.into_keys().map(|(_, time)| time).collect(),
    }
}

//! From a runtime address to a place in a module of the profile, and at the end to names.

pub mod interval;
mod symbolizers;

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use crate::binary::{Binary, BinaryId, Contents, Version};
use crate::kernel;
use crate::process::jit::Jit;
use crate::process::{AddressSpace, Code};
use crate::profile::{
    LocationId, Module, ModuleId, ModuleKind, NO_ADDRESS, Namer, Profile, code_segment,
    is_kernel_address,
};

/// Naming a binary can take seconds, in which no record is read. So it waits for the end, with the
/// file open, unless more than this many files are held for nothing else.
const MAX_HELD_FILES: usize = 128;
const OVERWRITTEN: &str =
    "it was written to after it was mapped; replace a binary by renaming a new file over it";

pub struct Modules {
    namer: Namer,
    by_binary: HashMap<BinaryId, ModuleId>,
    /// The modules that have no names yet, with their files, oldest first.
    held: VecDeque<(ModuleId, Arc<Contents>)>,
    by_version: HashMap<Version, ModuleId>,
    jits: HashMap<u32, Jit>,
    /// The processes in `jits` that have a frame in the profile.
    sampled_jits: HashMap<u32, ModuleId>,
    kernel: Option<ModuleId>,
    kernel_symbols: Option<kernel::Symbols>,
    unknown: Option<ModuleId>,
    warnings: Vec<String>,
}

impl Modules {
    pub fn new(namer: Namer) -> Self {
        Self {
            namer,
            by_binary: HashMap::default(),
            held: VecDeque::new(),
            by_version: HashMap::default(),
            jits: HashMap::default(),
            sampled_jits: HashMap::default(),
            kernel: None,
            kernel_symbols: None,
            unknown: None,
            warnings: Vec::new(),
        }
    }

    pub fn user_location(
        &mut self,
        profile: &mut Profile,
        space: &AddressSpace,
        pid: u32,
        time: u64,
        address: u64,
    ) -> LocationId {
        match space.find(address).map(|mapping| &mapping.code) {
            Some(Code::Binary { binary, bias }) => {
                let module = self.module(profile, binary);
                profile.location(module, address.wrapping_sub(*bias))
            }
            Some(Code::Jit) => {
                let time = if self.jit(pid).is_timed() { time } else { 0 };
                let add = || profile.add_module(Module::jit(pid));
                let module = *self.sampled_jits.entry(pid).or_insert_with(add);
                profile.location_at(module, address, time)
            }
            None => {
                let unknown =
                    || profile.add_module(Module::new(ModuleKind::Foreign, "[unknown]", &[]));
                let module = *self.unknown.get_or_insert_with(unknown);
                // A broken stack may hold a pointer that the kernel has leaked to the process.
                profile
                    .location(module, if is_kernel_address(address) { NO_ADDRESS } else { address })
            }
        }
    }

    pub fn kernel_location(&mut self, profile: &mut Profile, address: u64) -> LocationId {
        let module = *self.kernel.get_or_insert_with(|| profile.add_module(Module::kernel(&[])));
        profile.kernel_location(module, address)
    }

    fn module(&mut self, profile: &mut Profile, binary: &Binary) -> ModuleId {
        *self.by_binary.entry(binary.id).or_insert_with(|| {
            let mut add = |module| {
                let module = profile.add_module(module);
                self.held.extend(binary.contents.clone().map(|contents| (module, contents)));
                module
            };
            let file = Module::file(&binary.path, binary.build_id());
            match binary.contents.as_deref() {
                // It may have been idle and let go, and now be back.
                Some(Contents::File { version, .. }) => {
                    *self.by_version.entry(*version).or_insert_with(|| add(file))
                }
                Some(Contents::Vdso(_)) => add(Module::vdso(binary.build_id())),
                None => add(file),
            }
        })
    }

    pub fn jit(&mut self, pid: u32) -> &mut Jit {
        self.jits.entry(pid).or_insert_with(|| Jit::new(pid))
    }

    /// The processes whose JIT says when it moves code.
    pub fn timed_jits(&self) -> impl Iterator<Item = u32> {
        self.jits.iter().filter(|(_, jit)| jit.is_timed()).map(|(&pid, _)| pid)
    }

    /// The process has exited or called exec.
    pub fn end_process(&mut self, profile: &mut Profile, pid: u32) {
        if let Some(jit) = self.jits.remove(&pid)
            && let Some(module) = self.sampled_jits.remove(&pid)
        {
            let names = jit.read(&mut self.warnings);
            self.namer.name_jit(profile, module, |address, time| names.lookup(address, time));
        }
    }

    pub fn sweep(&mut self, profile: &mut Profile, evicted: &[BinaryId]) {
        let sampled = self.jits.iter_mut().filter(|(pid, _)| self.sampled_jits.contains_key(pid));
        sampled.for_each(|(_, jit)| jit.look_for_map());
        if evicted.is_empty() {
            return;
        }
        for binary in evicted {
            self.by_binary.remove(binary);
        }
        let in_use: foldhash::HashSet<ModuleId> = self.by_binary.values().copied().collect();
        let mut idle = self.held.iter().filter(|(module, _)| !in_use.contains(module)).count();
        for (module, contents) in std::mem::take(&mut self.held) {
            if idle > MAX_HELD_FILES && !in_use.contains(&module) {
                idle -= 1;
                self.name(profile, module, &contents);
            } else {
                self.held.push_back((module, contents));
            }
        }
    }

    /// Names all that is left, and gives the warnings.
    pub fn finish(mut self, profile: &mut Profile) -> Vec<String> {
        for (module, contents) in std::mem::take(&mut self.held) {
            self.name(profile, module, &contents);
        }
        for pid in self.jits.keys().copied().collect::<Vec<_>>() {
            self.end_process(profile, pid);
        }
        if let Some(module) = self.kernel {
            let named = self.name_kernel(profile, module);
            self.warnings.extend(named.err());
        }
        self.warnings.extend(self.namer.take_warnings());
        self.warnings
    }

    fn name(&mut self, profile: &mut Profile, module: ModuleId, contents: &Contents) {
        if let Contents::File { version, .. } = contents {
            self.by_version.remove(version);
        }
        let path = profile[module].path.clone();
        let mut warn =
            |cause: &str| self.warnings.push(format!("no names for {}: {cause}", path.display()));
        if contents.keeps_names() {
            profile.module_mut(module).code = contents.file().and_then(code_segment);
            match contents.open(&path) {
                Ok(binary) => self.namer.name_binary(profile, module, binary),
                Err(error) => warn(&error.to_string()),
            }
        }
        // It may also have been written to while it was being read.
        if !contents.keeps_names() {
            profile.clear_names(module);
            if contents.has_build_id(&profile[module].build_id) {
                // Otherwise `report` would take the new file for this one.
                profile.module_mut(module).kind = ModuleKind::Foreign;
            }
            warn(OVERWRITTEN);
        }
    }

    fn name_kernel(&mut self, profile: &mut Profile, module: ModuleId) -> Result<(), String> {
        let symbols = self.kernel_symbols.take().map_or_else(kernel::Symbols::open, Ok);
        let mut symbols =
            symbols.map_err(|error| format!("no names for kernel frames: {error}"))?;
        *profile.module_mut(module) = Module::kernel(&kernel::build_id());
        self.namer.name_kernel(profile, module, &mut symbols);
        self.kernel_symbols = Some(symbols).filter(kernel::Symbols::stays_current);
        Ok(())
    }
}

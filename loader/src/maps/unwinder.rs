//! The unwinder in the kernel: its loaded programs, and the maps that they read and write.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use ehbpf_compiler::Artifact;
use ehbpf_compiler::layout::MAX_TABLE_BYTES;
use ehbpf_ir::Module;
use ehbpf_runtime::{ADD_FILE, Config, Map, Trigger, WALKER_SLOT, layout};

use super::chunks::ChunkLoader;
use super::counts::Counts;
use super::directory::CodeDirectory;
use super::files::FileIndex;
use super::map_hook::MapHook;
use super::programs::{self, LoadedProgram, find, tracepoint_error};
use super::ring::BpfRing;
use super::scratch::ScratchCounters;
use super::tables::TableStore;
use super::{JitRules, Maps, Members, Specs, outstanding, sizes};
use crate::binary::{BinaryId, TargetBinary};
use crate::host::Warnings;
use crate::host::sys::bpf::{ProgramInfo, attach_raw_tracepoint, program_info, set_slot};

/// What the maps hold at one moment.
#[derive(Default, serde::Serialize)]
pub struct MapUse {
    pub processes: usize,
    pub directory_bytes: usize,
    pub table_bytes: usize,
}

pub struct KernelUnwinder {
    pub directory: CodeDirectory,
    pub scratch: ScratchCounters,
    pub members: Members,
    pub jit_rules: JitRules,
    /// The loader of chunks, which exists only under the `code` engine.
    pub chunks: Option<ChunkLoader>,
    /// The most that the maps have taken at once.
    pub peak_map_bytes: u64,
    pub(super) config: Config,
    pub(super) ceiling: u64,
    pub(crate) maps: Maps,
    counts: Counts,
    files: FileIndex,
    specs: Specs,
    tables: TableStore,
    pub(super) programs: Vec<LoadedProgram>,
    /// The programs of language runtimes, each with its runtime's number.
    pub(super) runtime_programs: Vec<(u32, LoadedProgram)>,
    /// The map of Python's programs. It exists once a process has had Python.
    pub(super) python: Option<aya::maps::MapData>,
    _hooks: Vec<OwnedFd>,
    map_hook: MapHook,
}

impl KernelUnwinder {
    /// Creates the maps, loads the programs and attaches the hooks. `ceiling` is the most memory
    /// that the maps may ever take.
    pub fn load(mut config: Config, ceiling: u64, warnings: &Warnings) -> Result<Self> {
        sizes::fit(&mut config, ceiling)?;
        let maps = Maps::create(&config)?;
        let mut programs = load(&ehbpf_runtime::fixed_programs(&config), &maps)?;
        programs.extend(start_walkers(&config, &maps)?);
        let map_hook = MapHook::attach(&config, &maps, warnings)?;
        let attach = |(program, tracepoint)| {
            attach_raw_tracepoint(find(&programs, program), tracepoint)
                .map_err(|error| tracepoint_error(tracepoint, &error))
        };
        let triggers =
            config.triggers.iter().filter_map(|it| Some((it.entry(), it.raw_tracepoint()?)));
        let hooks = config.hooks().map(|hook| (hook.program(), hook.tracepoint()));
        let hooks = hooks.chain(triggers);
        let has_chunks = config.sizes.chunks > 0;
        let for_chunks =
            if has_chunks { (ceiling / 4).min(ceiling - config.map_bytes()) } else { 0 };
        Ok(Self {
            chunks: has_chunks
                .then(|| ChunkLoader::new(&config, &maps, for_chunks, warnings))
                .transpose()?,
            directory: CodeDirectory::new(&maps, &config)?,
            scratch: ScratchCounters::new(&maps, &config)?,
            members: Members::new(&maps, &config)?,
            jit_rules: JitRules::new(&maps, &config)?,
            counts: Counts::new(&maps, &config)?,
            files: FileIndex::new(&maps)?,
            specs: Specs::new(maps.memory(Map::Specs, &config)?, config.sizes.specs),
            tables: TableStore::new(maps.memory(Map::Tables, &config)?, &config),
            peak_map_bytes: config.map_bytes(),
            _hooks: hooks.map(attach).collect::<Result<_>>()?,
            runtime_programs: Vec::new(),
            python: None,
            map_hook,
            config,
            ceiling: ceiling - for_chunks,
            maps,
            programs,
        })
    }

    /// Returns the program to attach to a trigger.
    pub fn entry(&self, trigger: Trigger) -> BorrowedFd<'_> {
        find(&self.programs, trigger.entry())
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn map(&self, map: Map) -> BorrowedFd<'_> {
        self.maps.descriptor(map)
    }

    pub fn specs(&self) -> &Specs {
        &self.specs
    }

    pub fn ring(&self) -> Result<BpfRing> {
        BpfRing::new(&self.maps, &self.config)
    }

    pub fn set_cgroup(&self, directory: &File) -> Result<()> {
        set_slot(self.maps.descriptor(Map::Cgroup), 0, Some(directory.as_fd()))
            .context("can't give BPF the cgroup")
    }

    /// Lets BPF unwind through a binary that has finished compiling, by the table of `artifact`. That
    /// replaces any earlier table, and is `None` if the binary is unusable. Returns whether there was
    /// room.
    pub fn add(&mut self, binary: &TargetBinary, artifact: Option<&Arc<Artifact>>) -> Result<bool> {
        let table = match artifact {
            Some(artifact) => {
                let mut offset = self.tables.add(binary.id, artifact);
                if offset.is_none() && self.grow(self.tables.size_of(artifact))? {
                    offset = self.tables.add(binary.id, artifact);
                }
                offset.map(|offset| offset as u64)
            }
            None => Some(layout::BinaryEntry::UNUSABLE),
        };
        let is_placed = table.is_some_and(|table| self.directory.set_table(binary.id, table));
        if self.tables.has_replaced() {
            self.chunks.iter().for_each(|chunks| chunks.remove(binary.id));
            self.directory.announce_change();
            self.scratch.wait_for_samples();
            self.tables.free_replaced();
            return Ok(is_placed);
        }
        if let Some(entry) =
            self.directory.known_entry(binary.id).filter(|_| self.config.finds_files())
        {
            self.files.add(find(&self.programs, ADD_FILE), binary, entry);
        }
        Ok(is_placed)
    }

    /// Returns whether [`Self::add`] is likely to need a larger array of tables, which means
    /// loading new walker programs.
    pub fn must_grow_for(&self, artifact: &Artifact) -> bool {
        !self.tables.has_room_for(artifact)
    }

    /// Moves the tables to an array with room for `more` bytes, and reloads the walkers to use it.
    /// Returns whether the array could grow.
    fn grow(&mut self, more: usize) -> Result<bool> {
        let mut config = self.config.clone();
        let bytes = (u64::from(config.sizes.tables_bytes) + more as u64).next_power_of_two();
        config.sizes.tables_bytes = bytes as u32;
        let with_both = self.config.map_bytes() + Map::Tables.bytes(&config);
        // The verifier accepts only offsets below `MAX_TABLE_BYTES`. And with a portable object,
        // the user's own program can't be given a new map.
        if bytes >= MAX_TABLE_BYTES || with_both > self.ceiling || config.is_portable {
            return Ok(false);
        }
        let old = self.maps.recreate(Map::Tables, &config)?;
        let moved = self.maps.memory(Map::Tables, &config).and_then(|memory| {
            self.tables.copy_to(&memory);
            Ok((memory, start_walkers(&config, &self.maps)?))
        });
        let (memory, walkers) = moved.inspect_err(|_| drop(self.maps.replace(Map::Tables, old)))?;
        self.tables.move_to(memory, bytes as usize);
        self.programs.retain(|program| walkers.iter().all(|walker| walker.name != program.name));
        self.programs.extend(walkers);
        self.peak_map_bytes = self.peak_map_bytes.max(with_both);
        self.config = config;
        Ok(true)
    }

    /// Removes these binaries, and frees the memory of all that has been withdrawn.
    pub fn reclaim(&mut self, binaries: &[BinaryId]) {
        let entries = binaries.iter().filter_map(|&binary| self.directory.known_entry(binary));
        self.files.remove(&entries.collect::<Vec<_>>());
        self.scratch.wait_for_samples();
        for &binary in binaries {
            self.chunks.iter().for_each(|chunks| chunks.remove(binary));
            self.directory.remove(binary);
            self.tables.remove(binary);
        }
        self.directory.reclaim();
    }

    pub fn map_use(&self) -> MapUse {
        MapUse {
            processes: self.directory.processes(),
            directory_bytes: self.directory.used_bytes(),
            table_bytes: self.tables.used_bytes(),
        }
    }

    /// Returns the maps' current capacities, and the memory that they take.
    pub fn map_sizes(&self) -> (MapUse, u64) {
        let sizes = &self.config.sizes;
        let room = MapUse {
            processes: sizes.processes as usize,
            directory_bytes: sizes.directory_bytes as usize,
            table_bytes: sizes.tables_bytes as usize,
        };
        (room, self.config.map_bytes())
    }

    /// See [`Counts::capacity`].
    pub fn count_capacity(&self) -> usize {
        self.counts.capacity()
    }

    /// See [`Counts::peek`].
    pub fn peek_counts(&self) -> impl Iterator<Item = (u64, u64)> {
        self.counts.peek()
    }

    /// See [`Counts::take`].
    pub fn take_counts(&mut self) -> Vec<(u64, layout::Sum)> {
        self.counts.take(&self.scratch)
    }

    /// See [`Counts::unattributed`].
    pub fn unattributed(&self) -> impl Iterator<Item = layout::Sum> {
        self.counts.unattributed()
    }

    /// See [`outstanding::read`].
    pub fn outstanding_weights(&self, recording: Range<u64>) -> Result<Vec<(u64, u64)>> {
        outstanding::read(&self.maps, recording)
    }

    pub fn program_infos(&self) -> impl Iterator<Item = (&str, ProgramInfo)> {
        let runtimes = self.runtime_programs.iter().map(|(_, program)| program);
        self.programs.iter().chain(&self.map_hook.programs).chain(runtimes).filter_map(|program| {
            Some((&*program.name, program_info(program.descriptor.as_fd()).ok()?))
        })
    }
}

fn load(module: &Module, maps: &Maps) -> Result<Vec<LoadedProgram>> {
    programs::load(module, |name| maps.named(name))
}

/// Loads the walker of each trigger, and installs them. None is installed unless all have loaded.
fn start_walkers(config: &Config, maps: &Maps) -> Result<Vec<LoadedProgram>> {
    let mut walkers = Vec::new();
    for &trigger in &config.triggers {
        walkers.extend(load(&ehbpf_runtime::walker(config, trigger), maps)?);
    }
    for &trigger in &config.triggers {
        let array = maps.descriptor(config.programs_of(trigger));
        set_slot(array, WALKER_SLOT, Some(find(&walkers, trigger.walker())))
            .context("can't install the walker")?;
    }
    Ok(walkers)
}

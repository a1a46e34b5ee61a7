//! The maps, and their shapes.

use std::mem::size_of;

use ehbpf_ir::{MapDef, MapType};

use crate::layout::{
    Block, BlockKey, Blocked, FileCode, FileKey, Layout, PAGE, PID_LIMIT, Route, RouteKey, Space,
    Spec,
};
use crate::trigger::leaks::Call;
use crate::trigger::returns::{CallKey, Entered};
use crate::{Config, Trigger};

/// A masked offset may be the last in its array, and a struct is read from there.
const SLACK: u32 = PAGE as u32;
/// On average: a large chunk has a thousand pages, but most binaries have only a few.
const ROUTES_PER_CHUNK: u32 = 128;
const THREADS_PER_PROCESS: u32 = 4;
/// What the kernel adds to each element of a hash map, with its bucket.
const HASH_OVERHEAD: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Map {
    /// From pid to [`Space`].
    Spaces,
    /// From generation to [`Layout`].
    Layouts,
    /// `Control`, then `Mapping`s and `Binary`s.
    Directory,
    /// Every binary's table. It is replaced by a larger one when it is full.
    Tables,
    /// Slots of working memory.
    Scratch,
    /// Two halves of `Count`s.
    Counts,
    Ring,
    /// The first trigger's walker, and its chunks.
    Programs,
    /// The second trigger's walker.
    OtherPrograms,
    /// From [`FileKey`] to [`FileCode`].
    Files,
    /// From thread to [`Blocked`].
    Blocked,
    /// From thread to its call of an allocator.
    Calls,
    /// From [`BlockKey`] to [`Block`].
    Blocks,
    /// From `SiteKey` to what `--leaks` does there.
    Sites,
    /// From a heap of an allocator's to its number.
    Heaps,
    /// From thread to its default heap, and to the ticket that it is held with.
    AllocatorThreads,
    /// A ring of `Hold`s.
    Holds,
    LeakControl,
    /// From a place on a stack to the call of a function with a uretprobe that was made there.
    Entered,
    /// The one that [`Filter::Cgroup`](crate::Filter::Cgroup) means.
    Cgroup,
    /// From [`RouteKey`] to [`Route`].
    Routes,
    /// [`Spec`]s, by id.
    Specs,
    /// A bit for each pid: whether the process is the target's.
    Members,
    /// From thread to the CPU time that it had used when it was last looked at.
    CpuTimes,
}

impl Map {
    pub const ALL: [Self; 24] = {
        use Map::*;
        [
            Spaces,
            Layouts,
            Directory,
            Tables,
            Scratch,
            Counts,
            Ring,
            Programs,
            OtherPrograms,
            Files,
            Blocked,
            Calls,
            Blocks,
            Sites,
            Heaps,
            AllocatorThreads,
            Holds,
            LeakControl,
            Entered,
            Cgroup,
            Routes,
            Specs,
            Members,
            CpuTimes,
        ]
    };

    pub fn name(self) -> &'static str {
        match self {
            Self::Spaces => "ehbpf_spaces",
            Self::Layouts => "ehbpf_layouts",
            Self::Directory => "ehbpf_directory",
            Self::Tables => "ehbpf_tables",
            Self::Scratch => "ehbpf_scratch",
            Self::Counts => "ehbpf_counts",
            Self::Ring => "ehbpf_ring",
            Self::Programs => "ehbpf_programs",
            Self::OtherPrograms => "ehbpf_other",
            Self::Files => "ehbpf_files",
            Self::Blocked => "ehbpf_blocked",
            Self::Calls => "ehbpf_calls",
            Self::Blocks => "ehbpf_blocks",
            Self::Sites => "ehbpf_sites",
            Self::Heaps => "ehbpf_heaps",
            Self::AllocatorThreads => "ehbpf_callers",
            Self::Holds => "ehbpf_holds",
            Self::LeakControl => "ehbpf_leaks",
            Self::Entered => "ehbpf_entered",
            Self::Cgroup => "ehbpf_cgroup",
            Self::Routes => "ehbpf_routes",
            Self::Specs => "ehbpf_specs",
            Self::Members => "ehbpf_members",
            Self::CpuTimes => "ehbpf_cpu_times",
        }
    }

    pub fn definition(self, config: &Config) -> MapDef {
        let (name, sizes) = (self.name(), &config.sizes);
        // One entry, so that its address is a constant and every access a plain load.
        let array = |bytes| MapDef::array(name, bytes, 1).with_flags(MapDef::MMAPABLE);
        // A map that the recording doesn't use has one entry.
        let hash = |key: usize, value: usize, is_used: bool, entries: u32| {
            MapDef::new(
                name,
                MapType::Hash,
                key as u32,
                value as u32,
                if is_used { entries } else { 1 },
            )
        };
        let has = |trigger| config.triggers.contains(&trigger);
        match self {
            Self::Files => hash(
                size_of::<FileKey>(),
                size_of::<FileCode>(),
                config.finds_files(),
                sizes.processes / 4,
            ),
            Self::Blocked => hash(
                8,
                size_of::<Blocked>(),
                has(Trigger::Switch),
                sizes.processes * THREADS_PER_PROCESS,
            ),
            Self::Calls => hash(8, size_of::<Call>(), has(Trigger::Allocator), sizes.processes),
            Self::Blocks => hash(
                size_of::<BlockKey>(),
                size_of::<Block>(),
                has(Trigger::Allocator),
                sizes.blocks,
            )
            .with_flags(MapDef::NO_PREALLOCATION),
            Self::Members => array(if config.has_members() { PID_LIMIT / 8 } else { 8 }),
            Self::CpuTimes => {
                hash(8, 8, config.measures_cpu_time, sizes.processes * THREADS_PER_PROCESS)
                    .with_flags(MapDef::NO_PREALLOCATION)
            }
            Self::Sites
            | Self::Heaps
            | Self::AllocatorThreads
            | Self::Holds
            | Self::LeakControl => crate::trigger::leaks::map_definition(self, config),
            Self::OtherPrograms => MapDef::new(name, MapType::ProgArray, 4, 4, 1),
            Self::Spaces => {
                MapDef::new(name, MapType::Hash, 4, size_of::<Space>() as u32, sizes.processes)
            }
            Self::Layouts => {
                MapDef::new(name, MapType::Hash, 8, size_of::<Layout>() as u32, sizes.processes)
            }
            Self::Directory => array(sizes.directory_bytes + SLACK),
            Self::Tables => array(sizes.tables_bytes + SLACK),
            Self::Scratch => array(config.slots() * config.scratch_bytes()),
            Self::Counts => array(2 * config.counts_half_bytes() as u32),
            Self::Ring => MapDef::new(name, MapType::RingBuf, 0, 0, sizes.ring_bytes),
            Self::Programs => MapDef::new(name, MapType::ProgArray, 4, 4, 1 + sizes.chunks),
            Self::Entered => {
                let (key, value) = (size_of::<CallKey>() as u32, size_of::<Entered>() as u32);
                MapDef::new(name, MapType::LruHash, key, value, config.max_entered())
            }
            Self::Cgroup => MapDef::new(name, MapType::CgroupArray, 4, 4, 1),
            // The mask of an argument's number reaches into the next spec.
            Self::Specs => array((sizes.specs + 1) * size_of::<Spec>() as u32),
            Self::Routes => {
                let (key, value) = (size_of::<RouteKey>() as u32, size_of::<Route>() as u32);
                let routes = (ROUTES_PER_CHUNK * sizes.chunks).max(1);
                MapDef::new(name, MapType::Hash, key, value, routes)
                    .with_flags(MapDef::NO_PREALLOCATION)
            }
        }
    }

    /// The kernel memory that it takes.
    pub fn bytes(self, config: &Config) -> u64 {
        let map = self.definition(config);
        let entry = match map.map_type {
            MapType::RingBuf => 1,
            MapType::Hash | MapType::LruHash => {
                u64::from(map.key_size.next_multiple_of(8) + map.value_size) + HASH_OVERHEAD
            }
            _ => u64::from(map.value_size.next_multiple_of(8)),
        };
        // What user space maps takes whole pages of the running kernel's, which may be 64 KiB.
        let is_mapped = map.map_type == MapType::RingBuf || map.flags & MapDef::MMAPABLE != 0;
        let page =
            if is_mapped { u64::from(config.page_bytes).max(PAGE as u64) } else { PAGE as u64 };
        (entry * u64::from(map.max_entries)).next_multiple_of(page) + page
    }
}

impl Config {
    pub fn map_bytes(&self) -> u64 {
        Map::ALL.iter().map(|map| map.bytes(self)).sum()
    }
}

//! The directory tells BPF which code is where: the mappings of each generation, and the offset of
//! each binary's table.
//!
//! A *generation* is a number for one state of a process's mappings. BPF gives the process a new
//! one when they change.

use std::mem::{offset_of, size_of};
use std::ops::Range;
use std::sync::atomic::Ordering;

use anyhow::Result;
use aya::maps::{HashMap as BpfHashMap, MapData};
use ehbpf_runtime::layout::{
    self, Control, KnownExecutable, LayoutEntry, MAX_MAPPINGS, MappingEntry, ProbeCounts, Space,
    TIMED_JIT_BITS,
};
use ehbpf_runtime::{Config, Map};
use foldhash::{HashMap, HashSet};
use zerocopy::{IntoBytes, transmute};

use super::Maps;
use super::allocator::Allocator;
use crate::binary::BinaryId;
use crate::host::sys::memory::SharedMemory;
use crate::process::{self, AddressSpace, MappedCode, MappingList};

pub const ONLY_IF_ABSENT: u64 = aya_obj::generated::BPF_NOEXIST as u64;
const ONLY_IF_PRESENT: u64 = aya_obj::generated::BPF_EXIST as u64;
/// Publishing takes time in proportion to a process's mappings, so it is sparing with more than this
/// many.
pub const MANY_MAPPINGS: usize = 1024;

pub struct CodeDirectory {
    memory: SharedMemory,
    spaces: BpfHashMap<MapData, u32, [u8; size_of::<Space>()]>,
    layouts: BpfHashMap<MapData, u64, [u8; size_of::<LayoutEntry>()]>,
    allocator: Allocator,
    binaries: HashMap<BinaryId, Range<usize>>,
    published: HashMap<u64, Published>,
    /// Ranges that BPF can no longer find, but may still be reading.
    withdrawn: Vec<Range<usize>>,
    max_layouts: usize,
    /// User space checks each step through JIT code, so BPF needn't know the gaps in that code. Nobody
    /// checks an embedder's steps.
    is_exact: bool,
}

struct Published {
    space: AddressSpace,
    /// Where the mappings are in the array, or `None` once they are withdrawn. The entry stays for
    /// one more sweep, since stacks of this generation may still be in the ring buffer.
    range: Option<Range<usize>>,
}

impl CodeDirectory {
    pub fn new(maps: &Maps, config: &Config) -> Result<Self> {
        let memory = maps.memory(Map::Directory, config)?;
        memory.write(offset_of!(Control, kernel), config.kernel.as_bytes());
        memory
            .write(offset_of!(Control, namespace), config.namespace.unwrap_or_default().as_bytes());
        memory.write(offset_of!(Control, page_bytes), config.page_bytes.as_bytes());
        memory.write(offset_of!(Control, pointer_auth_mask), config.pointer_auth_mask.as_bytes());
        memory.write(offset_of!(Control, started), Control::NOT_STARTED.as_bytes());
        Ok(Self {
            memory,
            spaces: maps.typed(Map::Spaces)?,
            layouts: maps.typed(Map::Layouts)?,
            allocator: Allocator::new(size_of::<Control>()..config.sizes.directory_bytes as usize),
            binaries: HashMap::default(),
            published: HashMap::default(),
            withdrawn: Vec::new(),
            max_layouts: config.sizes.processes as usize,
            is_exact: config.triggers.is_empty(),
        })
    }

    /// Returns a process's current generation, or `None` if BPF has not seen the process.
    pub fn generation(&self, pid: u32) -> Option<u64> {
        self.space(pid).map(|space| space.generation)
    }

    /// Returns the word of the runtime that BPF takes a process to have, or `None` if BPF has not seen
    /// the process.
    pub fn runtime(&self, pid: u32) -> Option<u64> {
        self.space(pid).map(|space| space.runtime)
    }

    fn space(&self, pid: u32) -> Option<Space> {
        Some(transmute!(self.spaces.get(&pid, 0).ok()?))
    }

    /// Makes BPF follow a process even before its first sample.
    pub fn follow(&mut self, pid: u32) {
        if self.generation(pid).is_none() {
            self.start_generation(pid, 0, ONLY_IF_ABSENT);
        }
    }

    /// Starts a new generation for a process that BPF follows, so that BPF stops using the mappings
    /// that were published for it.
    pub fn advance(&mut self, pid: u32) {
        self.set_runtime(pid, self.runtime(pid).unwrap_or(0));
    }

    /// Sets a process's [`Space::runtime`]. An entry can only be written whole, so this also starts a
    /// generation.
    pub fn set_runtime(&mut self, pid: u32, runtime: u64) {
        self.start_generation(pid, runtime, ONLY_IF_PRESENT);
        self.announce_change();
    }

    /// Lets BPF guess the runtime of each process that runs this executable.
    pub fn add_executable(&self, executable: &KnownExecutable) {
        let offset =
            offset_of!(Control, executables) + executable.index() * size_of_val(executable);
        self.memory.write(offset, executable.as_bytes());
        self.memory.word(offset_of!(Control, has_executables)).store(1, Ordering::SeqCst);
    }

    /// Has BPF send each of a runtime's code objects again, under a new number.
    pub fn resend_code(&self) {
        self.memory.word(offset_of!(Control, code_salt)).fetch_add(1, Ordering::SeqCst);
    }

    fn start_generation(&mut self, pid: u32, runtime: u64, condition: u64) {
        let generation =
            self.memory.word(offset_of!(Control, generations)).fetch_add(1, Ordering::SeqCst) + 1;
        let space: [u8; size_of::<Space>()] =
            transmute!(Space { generation, has_unpublished_code: 0, runtime });
        // This fails if the condition doesn't hold, or if the map is full. In that case user space
        // unwinds the process's samples.
        let _ = self.spaces.insert(pid, space, condition);
    }

    /// Has BPF look up again the mappings and tables that it remembers.
    pub(super) fn announce_change(&self) {
        self.memory.word(offset_of!(Control, changes)).fetch_add(1, Ordering::SeqCst);
    }

    pub fn published(&self, generation: u64) -> Option<&AddressSpace> {
        self.published.get(&generation).map(|published| &published.space)
    }

    /// Gives BPF a generation's mappings, if there is room. If not, that generation's samples keep
    /// arriving as snapshots.
    pub fn publish(&mut self, generation: u64, space: &AddressSpace) {
        let is_published =
            self.published.get(&generation).is_some_and(|published| published.range.is_some());
        let mappings = if self.is_exact { space.mappings() } else { space.extents() };
        if is_published
            || generation == 0
            || generation & Space::UNFOLLOWED != 0
            || mappings.is_empty()
            || mappings.len() > MAX_MAPPINGS
        {
            return;
        }
        let exact = Some(space.mappings())
            .filter(|exact| (mappings.len() + 1..=MANY_MAPPINGS).contains(&exact.len()));
        let both = mappings.iter().chain(exact.into_iter().flat_map(MappingList::iter));
        let Some(entries) = both.map(|mapping| self.encode(mapping)).collect::<Option<Vec<_>>>()
        else {
            return;
        };
        let Some(range) =
            self.allocator.allocate(size_of::<LayoutEntry>() + entries.as_bytes().len())
        else {
            return;
        };
        let list = |first: usize, list: &MappingList| LayoutEntry {
            offset: (range.start + size_of::<LayoutEntry>() + first * size_of::<MappingEntry>())
                as u32,
            mappings: list.len() as u32,
        };
        let layout = list(0, mappings);
        self.memory
            .write(range.start, exact.map_or(layout, |it| list(mappings.len(), it)).as_bytes());
        self.memory.write(layout.offset as usize, entries.as_bytes());
        let layout: [u8; size_of::<LayoutEntry>()] = transmute!(layout);
        if self.layouts.insert(generation, layout, ONLY_IF_ABSENT).is_ok() {
            self.published
                .insert(generation, Published { space: space.clone(), range: Some(range) });
        } else {
            self.allocator.release(range);
        }
    }

    fn encode(&mut self, mapping: &process::CodeMapping) -> Option<MappingEntry> {
        let (binary, bias) = match &mapping.code {
            MappedCode::Binary { binary, bias } => (self.entry(binary.id)? as u64, bias.0),
            MappedCode::Jit => (MappingEntry::JIT, 0),
        };
        Some(MappingEntry {
            start: mapping.addresses.start.0,
            end: mapping.addresses.end.0,
            bias,
            binary,
        })
    }

    /// Returns the offset of a binary's entry, or `None` if there is no room for one. A new entry
    /// says that its table is pending.
    pub fn entry(&mut self, binary: BinaryId) -> Option<usize> {
        if let Some(range) = self.binaries.get(&binary) {
            return Some(range.start);
        }
        let range = self.allocator.allocate(size_of::<layout::BinaryEntry>())?;
        self.memory.write(
            range.start,
            layout::BinaryEntry { table: layout::BinaryEntry::PENDING }.as_bytes(),
        );
        self.binaries.insert(binary, range.clone());
        Some(range.start)
    }

    /// Like [`Self::entry`], but never creates an entry.
    pub fn known_entry(&self, binary: BinaryId) -> Option<usize> {
        self.binaries.get(&binary).map(|range| range.start)
    }

    /// Sets a binary's [`layout::BinaryEntry::table`]. Returns whether its entry found room.
    pub fn set_table(&mut self, binary: BinaryId, table: u64) -> bool {
        let entry = self.entry(binary);
        entry
            .inspect(|entry| {
                self.memory
                    .word(entry + offset_of!(layout::BinaryEntry, table))
                    .store(table, Ordering::Release)
            })
            .is_some()
    }

    /// Withdraws a binary's entry. No published mapping may still refer to it.
    pub fn remove(&mut self, binary: BinaryId) {
        self.withdrawn.extend(self.binaries.remove(&binary));
    }

    pub fn processes(&self) -> usize {
        self.spaces.keys().count()
    }

    pub fn used_bytes(&self) -> usize {
        size_of_val(self.memory.words()) - self.allocator.free_bytes()
    }

    /// Returns whether the directory is so full that a sweep should come early.
    pub fn is_filling_up(&self) -> bool {
        self.allocator.free_bytes() < self.memory.words().len() * 8 / 4
            || self.published.len() > self.max_layouts * 3 / 4
    }

    /// Withdraws the generations that no process is in, and forgets those that the last sweep
    /// withdrew.
    pub fn sweep(&mut self) {
        let entries: Vec<_> = self.spaces.iter().flatten().collect();
        let mut live = HashSet::default();
        for (pid, space) in entries {
            let space: Space = transmute!(space);
            if process::exists(pid) {
                live.insert(space.generation);
            } else {
                // We began to follow this process after it exited, so BPF never removed it.
                let _ = self.spaces.remove(&pid);
            }
        }
        self.published.retain(|generation, published| {
            if live.contains(generation) {
                return true;
            }
            let Some(range) = published.range.take() else {
                return false;
            };
            let _ = self.layouts.remove(generation);
            self.withdrawn.push(range);
            true
        });
        self.announce_change();
    }

    /// Frees the withdrawn ranges. No BPF program that started before they were withdrawn may still
    /// be running.
    pub fn reclaim(&mut self) {
        self.withdrawn.drain(..).for_each(|range| self.allocator.release(range));
    }

    /// Sets the processes whose stacks with JIT frames BPF sends repeatedly, each time with a
    /// timestamp. Other processes' stacks are only counted after the first time.
    pub fn time_jit_stacks(&self, pids: impl Iterator<Item = u32>) {
        let mut words = [0u64; TIMED_JIT_BITS / 64];
        for bit in pids.map(|pid| pid as usize % TIMED_JIT_BITS) {
            words[bit / 64] |= 1 << (bit % 64);
        }
        // A needless store would invalidate these cache lines on every CPU that samples.
        if self.memory.read::<[u64; TIMED_JIT_BITS / 64]>(offset_of!(Control, timed_jits)) != words
        {
            self.memory.write(offset_of!(Control, timed_jits), words.as_bytes());
        }
    }

    /// Sets the time, on the monotonic clock, from which waits and CPU time are counted.
    pub fn set_started(&self, time: u64) {
        self.memory.word(offset_of!(Control, started)).store(time, Ordering::SeqCst);
    }

    pub(super) fn cpu_time(&self) -> u64 {
        self.memory.word(offset_of!(Control, cpu_time)).load(Ordering::SeqCst)
    }

    /// Keeps BPF from ever waking us for perf's records.
    pub fn silence_news(&self) {
        self.memory.word(offset_of!(Control, news_due)).store(u64::MAX, Ordering::SeqCst);
    }

    /// Starts or stops every trigger but the clock.
    pub fn set_armed(&self, is_armed: bool) {
        self.memory.word(offset_of!(Control, is_armed)).store(is_armed.into(), Ordering::SeqCst);
    }

    /// Starts or stops taking samples at the clocks' ticks.
    pub fn set_sampling(&self, is_sampling: bool) {
        let word = self.memory.word(offset_of!(Control, is_sampling));
        word.store(is_sampling.into(), Ordering::SeqCst);
    }

    pub fn untracked(&self) -> u64 {
        self.memory.word(offset_of!(Control, untracked)).load(Ordering::SeqCst)
    }

    pub fn probes(&self) -> ProbeCounts {
        let word = |index| self.memory.word(offset_of!(Control, probes) + 8 * index);
        let words: [u64; size_of::<ProbeCounts>() / 8] =
            std::array::from_fn(|index| word(index).load(Ordering::SeqCst));
        zerocopy::transmute!(words)
    }

    pub fn lost_notices(&self) -> u64 {
        self.memory.word(offset_of!(Control, lost_notices)).load(Ordering::SeqCst)
    }
}

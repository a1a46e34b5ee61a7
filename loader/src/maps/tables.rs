//! Stores unwind tables in their BPF array, with one copy of each distinct table.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ehbpf_compiler::{Artifact, ChainMap, Table};
use ehbpf_runtime::Config;
use ehbpf_runtime::layout::ChainHeader;
use foldhash::HashMap;
use zerocopy::IntoBytes;

use super::allocator::Allocator;
use crate::binary::BinaryId;
use crate::host::sys::memory::SharedMemory;

pub struct TableStore {
    memory: SharedMemory,
    bytes: usize,
    has_chain_maps: bool,
    allocator: Allocator,
    /// The table of each binary. Binaries with the same table share one artifact, and so one entry.
    stored: HashMap<BinaryId, Arc<StoredTable>>,
    /// The tables that a newer one has replaced, and that BPF may still be reading.
    replaced: Vec<Arc<StoredTable>>,
}

struct StoredTable {
    artifact: Arc<Artifact>,
    range: Range<usize>,
}

impl TableStore {
    pub fn new(memory: SharedMemory, config: &Config) -> Self {
        let bytes = config.sizes.tables_bytes as usize;
        Self {
            memory,
            bytes,
            has_chain_maps: config.follows_chains(),
            allocator: Allocator::new(0..bytes),
            stored: HashMap::default(),
            replaced: Vec::new(),
        }
    }

    /// Stores a binary's table, and returns its offset, or `None` if there is no room.
    pub fn add(&mut self, binary: BinaryId, artifact: &Arc<Artifact>) -> Option<usize> {
        let stored =
            match self.stored.values().find(|stored| Arc::ptr_eq(&stored.artifact, artifact)) {
                Some(stored) => stored.clone(),
                None => {
                    let range = self.allocator.allocate(self.size_of(artifact))?;
                    self.write(range.start, artifact.table());
                    Arc::new(StoredTable { artifact: artifact.clone(), range })
                }
            };
        let offset = stored.range.start + self.header_bytes();
        self.replaced.extend(self.stored.insert(binary, stored));
        Some(offset)
    }

    fn header_bytes(&self) -> usize {
        if self.has_chain_maps { size_of::<ChainHeader>() } else { 0 }
    }

    /// Writes a table, with its chain map if BPF reads those.
    fn write(&self, offset: usize, table: &Table) {
        let (start, bytes) = (offset + self.header_bytes(), table.as_bytes());
        self.memory.write(start, bytes);
        if self.has_chain_maps {
            let generated = table.generated_code().unwrap_or_default();
            let mut header = ChainHeader {
                offset: bytes.len() as u32,
                generated_start: generated.start,
                generated_end: generated.end,
                ..ChainHeader::default()
            };
            if let Some((map, span)) = table.chain_map().zip(table.spans().first()) {
                (header.start, header.length) = (span.start, span.len);
                header.shift = match map {
                    ChainMap::Bitmap { shift } => shift,
                    ChainMap::Sized => ChainHeader::SIZED,
                };
                self.memory.write(start + bytes.len(), table.build_chain_map(map).as_bytes());
            }
            self.memory.write(offset, header.as_bytes());
        }
    }

    /// Returns how many bytes a table takes in the array.
    pub fn size_of(&self, artifact: &Artifact) -> usize {
        let table = artifact.table();
        let map = table.chain_map().filter(|_| self.has_chain_maps);
        self.header_bytes() + table.as_bytes().len() + map.map_or(0, |it| table.chain_map_bytes(it))
    }

    /// Returns whether a table is likely to fit, though the free space is in pieces.
    pub fn has_room_for(&self, artifact: &Artifact) -> bool {
        self.size_of(artifact) <= self.allocator.free_bytes() / 2
    }

    pub fn has_replaced(&self) -> bool {
        !self.replaced.is_empty()
    }

    /// Frees the replaced tables that no other binary shares. No running BPF program may still be
    /// reading them.
    pub fn free_replaced(&mut self) {
        for stored in self.replaced.drain(..).filter_map(Arc::into_inner) {
            self.allocator.release(stored.range);
        }
    }

    /// Frees a binary's table, unless another binary shares it. No running BPF program may still be
    /// able to find the binary.
    pub fn remove(&mut self, binary: BinaryId) {
        if let Some(stored) = self.stored.remove(&binary).and_then(Arc::into_inner) {
            self.allocator.release(stored.range);
        }
    }

    pub fn used_bytes(&self) -> usize {
        self.bytes - self.allocator.free_bytes()
    }

    /// Fills a larger array with the tables, at the same offsets.
    pub fn copy_to(&self, memory: &SharedMemory) {
        for (to, from) in memory.words().iter().zip(self.memory.words()) {
            to.store(from.load(Ordering::Relaxed), Ordering::Relaxed);
        }
    }

    /// Switches to a larger array that [`Self::copy_to`] has filled.
    pub fn move_to(&mut self, memory: SharedMemory, bytes: usize) {
        self.allocator.release(self.bytes..bytes);
        (self.memory, self.bytes) = (memory, bytes);
    }
}

//! Stores unwind tables in their BPF array, with one copy of each distinct table.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ehbpf_compiler::layout::FRAME_POINTER_GRANULE_SHIFT;
use ehbpf_compiler::{Artifact, Table};
use ehbpf_runtime::Config;
use ehbpf_runtime::layout::BitmapHeader;
use foldhash::HashMap;
use zerocopy::IntoBytes;

use super::allocator::Allocator;
use crate::binary::BinaryId;
use crate::host::sys::memory::SharedMemory;

pub struct TableStore {
    memory: SharedMemory,
    bytes: usize,
    has_bitmaps: bool,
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
            has_bitmaps: config.has_bitmaps(),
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
                    let bytes = self.encode(artifact.table());
                    let range = self.allocator.allocate(bytes.len())?;
                    self.memory.write(range.start, &bytes);
                    Arc::new(StoredTable { artifact: artifact.clone(), range })
                }
            };
        let offset =
            stored.range.start + if self.has_bitmaps { size_of::<BitmapHeader>() } else { 0 };
        self.replaced.extend(self.stored.insert(binary, stored));
        Some(offset)
    }

    /// Returns a table's bytes, with its frame-pointer bitmap if BPF reads those.
    fn encode<'a>(&self, table: &'a Table) -> Cow<'a, [u8]> {
        if !self.has_bitmaps {
            return table.as_bytes().into();
        }
        let (start, words) = table.frame_pointer_bitmap().unwrap_or_default();
        let length = (64 * words.len() as u32) << FRAME_POINTER_GRANULE_SHIFT;
        let header = BitmapHeader { start, length, offset: table.as_bytes().len() as u32 };
        [header.as_bytes(), table.as_bytes(), words.as_bytes()].concat().into()
    }

    /// Returns how many bytes a table takes in the array.
    pub fn size_of(&self, artifact: &Artifact) -> usize {
        self.encode(artifact.table()).len()
    }

    /// Returns whether a table is likely to fit, though the free space is in pieces.
    pub fn has_room_for(&self, artifact: &Artifact) -> bool {
        artifact.table().as_bytes().len() <= self.allocator.free_bytes() / 2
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

//! Generations, by which BPF knows whether the mappings that user space published for a process are
//! still current.

use std::mem::size_of;

use ehbpf_ir::{Builder, FuncId, Helper, Int, Ptr, field};

use crate::Map;
use crate::generator::scratch::Scratch;
use crate::generator::{Generator, key};
use crate::layout::{Control, LayoutEntry, MAX_MAPPINGS, MappingEntry, Space};
use crate::walk::lookup::last_at_most;

/// Flags of `bpf_map_update_elem`.
#[derive(Clone, Copy)]
pub enum Insert {
    Always = 0,
    IfAbsent = 1,
}

impl Generator<'_> {
    /// Looks up a process's [`Space`]. The result is null if it has none.
    pub fn space<'f>(&self, pid: Int<'f>) -> Ptr<'f> {
        pid.builder().lookup(self.map(Map::Spaces), key(pid))
    }

    /// Adds a process's [`Space`], which `fill` writes over zeros.
    pub fn insert_space<'f>(&self, pid: Int<'f>, insert: Insert, fill: impl FnOnce(Ptr<'f>)) {
        let b = pid.builder();
        let space = b.slot(size_of::<Space>());
        space.zero(size_of::<Space>());
        fill(space);
        b.call(Helper::MapUpdateElem, (self.map(Map::Spaces), key(pid), space, insert as u32));
        self.announce_change(b);
    }

    pub fn remove_space(&self, pid: Int<'_>) {
        let b = pid.builder();
        let error = b.call(Helper::MapDeleteElem, (self.map(Map::Spaces), key(pid)));
        b.if_(error.low32().eq(0), || self.announce_change(b));
    }

    pub fn new_generation<'f>(&self, b: &'f Builder<'f>) -> Int<'f> {
        self.control(b).fetch_add(field!(Control, generations), 1) + 1
    }

    /// Moves a process to a new, unpublished generation, and returns that generation.
    pub fn start_generation<'f>(&self, space: Ptr<'f>) -> Int<'f> {
        let b = space.builder();
        let generation = self.new_generation(b);
        space.store(field!(Space, has_unpublished_code), 0);
        space.store(field!(Space, generation), generation);
        self.announce_change(b);
        generation
    }

    fn announce_change<'f>(&self, b: &'f Builder<'f>) {
        // A fetching atomic is a full barrier, so no CPU sees the counter change before the map
        // does.
        self.control(b).fetch_add(field!(Control, changes), 1);
    }

    /// Returns the sampled process's [`LayoutEntry`] as one word, or 0 if it isn't published yet.
    pub fn current_layout<'f>(&self, scratch: Ptr<'f>) -> Int<'f> {
        let b = scratch.builder();
        let layout = b.var(scratch.load(field!(Scratch, process.layout)));
        b.if_(layout.eq(0), || {
            layout.set(self.layout(scratch.load(field!(Scratch, process.generation))));
            scratch.store(field!(Scratch, process.layout), layout);
        });
        layout.get()
    }

    /// Returns a generation's [`LayoutEntry`] as one word, or 0 if user space hasn't published it.
    pub fn layout<'f>(&self, generation: Int<'f>) -> Int<'f> {
        let b = generation.builder();
        let (found, layout) = (b.lookup(self.map(Map::Layouts), key(generation)), b.var(0));
        b.if_(!found.is_null(), || layout.set(found.load64(0)));
        layout.get()
    }
}

pub fn first_mapping(layout: Int<'_>) -> Int<'_> {
    (layout >> (8 * field!(LayoutEntry, offset).offset)).low32()
}

/// Defines a function of `(layout, address)` that returns the offset of the last [`MappingEntry`]
/// that starts at or below the address. If none does, it returns the first.
pub fn define_find_mapping(g: &Generator<'_>, name: &str) -> FuncId {
    g.function(name, 2, |b| {
        let (layout, address) = (b.param(0), b.param(1));
        let count = (layout >> (8 * field!(LayoutEntry, mappings).offset)).low32();
        let start = |offset| g.directory(offset).load(field!(MappingEntry, start));
        b.ret(last_at_most(
            address,
            first_mapping(layout),
            count,
            size_of::<MappingEntry>(),
            MAX_MAPPINGS,
            start,
        ));
    })
}

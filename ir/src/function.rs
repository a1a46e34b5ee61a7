//! A function: its signature, blocks, variables and stack slots.

use cranelift_entity::{EntityRef, EntitySet, PrimaryMap, entity_impl};
use petgraph::graph::{DiGraph, NodeIndex};

use super::{Constant, Inst, Operand, Terminator, Type, Value};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Block(u32);
entity_impl!(Block, "block");

/// A mutable local. Unlike a [`Value`], it can be set more than once. It is kept in a register if
/// possible.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Variable(u32);
entity_impl!(Variable, "var");

/// An addressable range of bytes on the stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Slot(u32);
entity_impl!(Slot, "slot");

/// The type of a program, which determines its context and the helpers that it may call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ProgramType {
    /// A kprobe, kretprobe or uprobe.
    Kprobe,
    SleepingUprobe,
    Tracepoint,
    PerfEvent,
    RawTracepoint,
    /// An fexit program, on the return of a kernel function that is chosen at load time.
    FunctionExit,
    /// An iterator that runs for each task as its descriptor is read. It may sleep.
    TaskIterator,
}

impl ProgramType {
    /// The type's number in `enum bpf_prog_type`.
    pub const fn number(self) -> u32 {
        match self {
            Self::Kprobe | Self::SleepingUprobe => 2,
            Self::Tracepoint => 5,
            Self::PerfEvent => 7,
            Self::RawTracepoint => 17,
            Self::FunctionExit | Self::TaskIterator => 26,
        }
    }

    pub const fn may_sleep(self) -> bool {
        matches!(self, Self::SleepingUprobe | Self::TaskIterator)
    }

    /// The ELF section name by which loaders recognise this type.
    pub const fn section(self) -> &'static str {
        match self {
            Self::Kprobe => "kprobe",
            Self::SleepingUprobe => "uprobe.s",
            Self::Tracepoint => "tracepoint",
            Self::PerfEvent => "perf_event",
            Self::RawTracepoint => "raw_tp",
            Self::FunctionExit => "fexit",
            Self::TaskIterator => "iter.s/task",
        }
    }

    /// The name of the struct by which the verifier recognises a global function's context
    /// parameter.
    pub const fn context_struct(self) -> Option<&'static str> {
        match self {
            // The verifier compares only names, and this one is the same on every architecture.
            Self::Kprobe | Self::SleepingUprobe => Some("bpf_user_pt_regs_t"),
            Self::Tracepoint | Self::FunctionExit | Self::TaskIterator => None,
            Self::PerfEvent => Some("bpf_perf_event_data"),
            Self::RawTracepoint => Some("bpf_raw_tracepoint_args"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Linkage {
    /// An entry point.
    Program(ProgramType),
    /// The function is verified again at each call, with all that is known of its arguments.
    Static,
    /// The function is verified once, on its own, knowing only the kinds of its parameters.
    Global,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Param {
    Int,
    /// Any pointer. A global function can't take one.
    Ptr,
    /// The context of a program of this type.
    Context(ProgramType),
    /// A pointer to this many bytes. A global function must test it for null.
    Memory(u32),
}

impl Param {
    pub const fn ty(self) -> Type {
        match self {
            Self::Int => Type::Int,
            Self::Ptr | Self::Context(_) | Self::Memory(_) => Type::Ptr,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct BlockData {
    pub insts: Vec<(Option<Value>, Inst)>,
    pub terminator: Terminator,
    /// Whether the block is rarely entered. A block that can be reached only through a cold one is
    /// cold too.
    pub cold: bool,
}

#[derive(Clone, Debug)]
pub struct Function {
    pub name: String,
    pub linkage: Linkage,
    /// Parameter `n` is value `n`.
    pub params: Vec<Param>,
    pub result: Type,
    pub values: PrimaryMap<Value, Type>,
    pub variables: PrimaryMap<Variable, Type>,
    /// The size in bytes of each stack slot.
    pub slots: PrimaryMap<Slot, usize>,
    pub blocks: PrimaryMap<Block, BlockData>,
    /// The blocks in the order written, the entry first. An import has none.
    pub layout: Vec<Block>,
}

impl Function {
    pub(super) fn new(name: &str, linkage: Linkage, params: &[Param]) -> Self {
        let mut blocks = PrimaryMap::new();
        let entry = blocks.push(BlockData::default());
        Self {
            name: name.to_owned(),
            linkage,
            params: params.to_vec(),
            result: Type::Int,
            values: params.iter().map(|param| param.ty()).collect(),
            variables: PrimaryMap::new(),
            slots: PrimaryMap::new(),
            blocks,
            layout: vec![entry],
        }
    }

    pub fn is_import(&self) -> bool {
        self.layout.is_empty()
    }

    pub fn entry(&self) -> Block {
        self.layout[0]
    }

    pub fn type_of(&self, operand: Operand) -> Type {
        match operand {
            Operand::Value(value) => self.values[value],
            Operand::Constant(Constant::Int(_)) => Type::Int,
            Operand::Constant(_) => Type::Ptr,
        }
    }

    /// The control-flow graph. Node `n` is block `n`.
    pub fn graph(&self) -> DiGraph<(), ()> {
        let mut graph = DiGraph::with_capacity(self.blocks.len(), 2 * self.blocks.len());
        for _ in self.blocks.keys() {
            graph.add_node(());
        }
        for (block, data) in &self.blocks {
            for target in data.terminator.successors() {
                graph.add_edge(NodeIndex::new(block.index()), NodeIndex::new(target.index()), ());
            }
        }
        graph
    }

    /// Returns the blocks that can be reached from the entry through blocks that `enter` accepts.
    pub fn reachable(&self, enter: impl Fn(&BlockData) -> bool) -> EntitySet<Block> {
        let mut seen = EntitySet::with_capacity(self.blocks.len());
        let mut pending = vec![self.entry()];
        while let Some(block) = pending.pop() {
            if enter(&self.blocks[block]) && seen.insert(block) {
                pending.extend(self.blocks[block].terminator.successors());
            }
        }
        seen
    }

    /// Drops dead blocks from the layout: the verifier refuses code that can't be reached.
    pub fn drop_dead_blocks(&mut self) {
        let reachable = self.reachable(|_| true);
        self.layout.retain(|&block| reachable.contains(block));
    }
}

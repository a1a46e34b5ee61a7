//! Drives a whole walk, from the thread's registers to `Scratch::frames`. It makes no tail call,
//! and needs a context only for a perf event, so any type of program can call it.
//!
//! Stock kernels allow calls only 8 deep, and an embedder needs some of those. So one loop drives
//! every kind of step, and the walk goes at most 4 calls below the function that asks for it.

pub mod begin;
pub mod bytecode;
pub mod cache;
pub mod chunk;
pub mod extended;
pub mod fast_path;
pub mod files;
pub mod frame_pointer;
pub mod lookup;
pub mod memory;
pub mod replay;
pub mod simple;
pub mod uprobes;

use ehbpf_compiler::Incomplete;
use ehbpf_ir::{FuncId, Int, Ptr, Var, field};

use crate::generator::scratch::{Scratch, progress};
use crate::generator::{Cpu, Generator};
use crate::layout::Space;
use crate::walk::memory::Memory;
use crate::walk::replay::Replay;

/// The most iterations that `bpf_loop` allows. Each frame needs only a bounded number of them.
const MAX_TURNS: u32 = 1 << 23;
/// How many times the fast path is called directly. A stack that ends within these calls needs
/// neither the other registers nor `bpf_loop`.
const DIRECT_CALLS: u32 = 8;

pub struct Unwind {
    pub memory: Memory,
    begin: FuncId,
    save_registers: FuncId,
    walk: FuncId,
    replay: Replay,
}

impl Unwind {
    pub fn define(g: &Generator<'_>) -> Self {
        let memory = Memory::define(g);
        let find_rule = lookup::define_find_rule(g);
        Self {
            memory,
            begin: begin::define_begin(g),
            save_registers: begin::define_save_registers(g),
            walk: fast_path::define(g, memory, find_rule),
            replay: Replay::define(g, memory, find_rule),
        }
    }

    /// Starts a walk, and returns its `progress`.
    pub fn begin<'f>(&self, g: &Generator<'_>, context: Option<Ptr<'f>>, cpu: Cpu<'f>) -> Int<'f> {
        g.call_in(self.begin, context, cpu)
    }

    pub fn save_registers<'f>(&self, g: &Generator<'_>, context: Option<Ptr<'f>>, cpu: Cpu<'f>) {
        g.call_in(self.save_registers, context, cpu);
    }

    /// Runs a started walk to its end, and stores the outcome in `progress` and in
    /// `Walk::progress`.
    pub fn run<'f>(
        &self,
        g: &Generator<'_>,
        context: Option<Ptr<'f>>,
        cpu: Cpu<'f>,
        progress: Var<'f>,
    ) {
        let b = cpu.slot.builder();
        b.for_range(0, DIRECT_CALLS, |_, calls| {
            calls.break_if(progress.ne(progress::WALKING));
            progress.set(b.call(self.walk, (cpu.slot,)));
        });
        b.if_(progress.ge(progress::WALKING), || {
            self.save_registers(g, context, cpu);
            progress.set(self.walk_on(g, cpu));
        });
        b.if_(progress.eq(Incomplete::UnknownMapping as u32).unlikely(), || {
            ask_for_new_mappings(g, cpu.scratch, progress)
        });
        cpu.scratch.store(field!(Scratch, walk.progress), progress);
    }

    fn walk_on<'f>(&self, g: &Generator<'_>, cpu: Cpu<'f>) -> Int<'f> {
        g.repeat("walk_on", MAX_TURNS, cpu, |b, Cpu { slot, scratch }| {
            let progress = b.var(0);
            b.switch(scratch.load(field!(Scratch, walk.progress)), |state| {
                for (case, function) in [
                    (progress::WALKING, self.walk),
                    (progress::REPLAYING, self.replay.frame),
                    (progress::EXTENDING, self.replay.step),
                ] {
                    state.case(case, || progress.set(b.call(function, (slot,))));
                }
                progress.set(b.call(self.replay.instruction, (slot,)));
            });
            scratch.store(field!(Scratch, walk.progress), progress);
            b.ret(b.select(progress.lt(progress::WALKING), 1, 0));
        });
        let (b, progress) = (cpu.slot.builder(), cpu.scratch.load(field!(Scratch, walk.progress)));
        b.select(progress.lt(progress::WALKING), progress, Incomplete::TooDeep as u32)
    }
}

/// Handles a pc in no known mapping. It may be in code for which the map hook started no new
/// generation. If so, this starts one and changes the outcome to `NotReady`.
fn ask_for_new_mappings<'f>(g: &Generator<'_>, scratch: Ptr<'f>, progress: Var<'f>) {
    let (b, space) = (scratch.builder(), g.space(scratch.load(field!(Scratch, sample.pid))));
    b.if_(!space.is_null(), || {
        b.if_(space.load(field!(Space, behind)).ne(0), || _ = g.advance(space));
        let generation = space.load(field!(Space, generation));
        b.if_(generation.ne(scratch.load(field!(Scratch, sample.generation))), || {
            scratch.store(field!(Scratch, sample.generation), generation);
            progress.set(Incomplete::NotReady as u32);
        });
    });
}

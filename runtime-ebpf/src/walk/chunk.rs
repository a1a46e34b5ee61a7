//! The `code` engine: the driver that is linked to each chunk, and the tail calls to it and back.
//!
//! When the fast path lacks a rule, the walker tail-calls the chunk that covers the address. The chunk
//! puts a simple rule in the rule cache, or unwinds the frame itself by an extended one, and tail-calls
//! the walker again. If it can do neither, the walker uses the table.
//!
//! A chunk never reads `Map::Tables`, so it needn't be reloaded when that array grows.

use std::mem::size_of;

use ehbpf_compiler::Incomplete;
use ehbpf_compiler::chunk::{Imported, PAGE_SHIFT, Stepped};
use ehbpf_compiler::layout::{KIND_MASK, OPERAND_SHIFT, RuleKind};
use ehbpf_ir::{Field, FuncId, Int, Ptr, Var, field};

use crate::generator::scratch::{Scratch, progress};
use crate::generator::{Generator, ScratchSlot, slot};
use crate::layout::{Route, RouteKey};
use crate::walk::begin::define_save_registers;
use crate::walk::cache::{self, FROM_CHUNK};
use crate::walk::short_cut::{next_pc, step_to, thread_pointer};
use crate::{CHUNK, Map, WALKER_SLOT};

/// The kernel allows 33 tail calls in a run. One reaches the walker, and a runtime and each chunk take two.
const MAX_CHUNKS_PER_SAMPLE: u32 = 15;

const CHUNKS_LEFT: Field = field!(Scratch, handoff.chunks_left);
const FRAMES: Field = field!(Scratch, handoff.frames);
const KNOWN: Field = field!(Scratch, step_state.frame.known);

/// The state that the walker and the chunks pass to one another, in addition to `WalkState`.
#[repr(C)]
pub struct ChunkHandoff {
    /// The address of the program's context, set while a chunk tail-calls back to the walker. A
    /// program that interrupts this one has a different context, and so won't match.
    returning: u64,
    chunks_left: u32,
    /// The depth of the last frame that a chunk was asked about, plus one.
    asked: u32,
    /// The number of frames whose rules came from chunks.
    frames: u32,
    /// 1 if the next frame's rule did.
    is_from_chunk: u32,
    route: Route,
}

fn cell(cell: u8) -> Field {
    field!(Scratch, step_state.frame.values[cell.into()])
}

impl Generator<'_> {
    fn has_chunks(&self) -> bool {
        self.trigger.is_some() && self.config.chunked_trigger() == self.trigger
    }
}

/// Runs `resume` if the walker was entered from a chunk, in the middle of a sample.
pub fn on_return<'f>(g: &Generator<'_>, context: Ptr<'f>, resume: impl FnOnce(ScratchSlot<'f>)) {
    if g.has_chunks() {
        let (b, returning) = (context.builder(), field!(Scratch, handoff.returning));
        let own = slot::own(g, b);
        b.if_(own.scratch.load(returning).eq(context.address()), || {
            own.scratch.store(returning, 0);
            resume(own);
        });
    }
}

pub fn begin(g: &Generator<'_>, ScratchSlot { slot, scratch }: ScratchSlot<'_>) {
    if g.has_chunks() {
        // Chunks can use only their CPU's own slot, so a walk in a spare slot skips them.
        let b = scratch.builder();
        let is_own = slot.eq(slot::own(g, b).slot);
        scratch.store(CHUNKS_LEFT, b.select(is_own, MAX_CHUNKS_PER_SAMPLE, 0));
        scratch.store(field!(Scratch, handoff.asked), 0);
        scratch.store(FRAMES, 0);
    }
}

/// Runs `found` if the walk should now enter a chunk for `address`, which is in `Scratch::mapping`.
pub fn route<'f>(g: &Generator<'_>, scratch: Ptr<'f>, address: Int<'f>, found: impl FnOnce()) {
    if !g.has_chunks() {
        return;
    }
    let (b, asked) = (scratch.builder(), field!(Scratch, handoff.asked));
    let (left, next) = (scratch.load(CHUNKS_LEFT), scratch.load(field!(Scratch, walk.depth)) + 1);
    b.if_(left.ne(0).and(scratch.load(asked).ne(next)), || {
        scratch.store(asked, next);
        let key = b.slot(size_of::<RouteKey>());
        key.store(field!(RouteKey, binary), scratch.load(field!(Scratch, mapping.binary)));
        let page = (address - scratch.load(field!(Scratch, mapping.bias))) >> PAGE_SHIFT;
        key.store(field!(RouteKey, page), page);
        let route = b.lookup(g.map(Map::Routes), key);
        b.if_(!route.is_null(), || {
            scratch.at(field!(Scratch, handoff.route)).copy_from(route, size_of::<Route>());
            scratch.store(CHUNKS_LEFT, scratch.load(CHUNKS_LEFT) - 1);
            found();
        });
    });
}

/// Tail-calls the chunk that [`route`] has found, if the fast path has stopped for one. Otherwise the
/// rest of the walk does without chunks, since it can't make a tail call.
pub fn enter<'f>(g: &Generator<'_>, context: Ptr<'f>, scratch: Ptr<'f>, progress: Var<'f>) {
    if g.has_chunks() {
        let b = scratch.builder();
        b.if_(progress.eq(progress::ROUTING), || {
            progress.set(progress::WALKING);
            scratch.store(field!(Scratch, walk.progress), progress);
            let index = scratch.load(field!(Scratch, handoff.route.slot));
            b.tail_call(context, g.map(Map::Programs), index);
        });
        scratch.store(CHUNKS_LEFT, 0);
    }
}

/// Returns a cached rule's `words` without [`FROM_CHUNK`], which it keeps for [`count_frame`].
pub fn take_flag<'f>(g: &Generator<'_>, scratch: Ptr<'f>, words: Int<'f>) -> Int<'f> {
    if g.config.sizes.chunks == 0 {
        return words;
    }
    scratch.store(field!(Scratch, handoff.is_from_chunk), words >> FROM_CHUNK.ilog2());
    words & (FROM_CHUNK - 1)
}

pub fn count_frame(g: &Generator<'_>, scratch: Ptr<'_>) {
    if g.has_chunks() {
        let more = scratch.load(field!(Scratch, handoff.is_from_chunk));
        scratch.store(FRAMES, scratch.load(FRAMES) + more);
    }
}

/// Adds the sample's frames to `SlotCounters::frames_by_code`, unless they were discarded.
pub fn tally(g: &Generator<'_>, scratch: Ptr<'_>) {
    if g.has_chunks() {
        let (status, total) =
            (scratch.load(field!(Scratch, sample.status)), field!(Scratch, tally.frames_by_code));
        let is_kept =
            status.ne(Incomplete::NotReady as u8).and(status.ne(Incomplete::NoRoom as u8));
        let frames = scratch.load(FRAMES);
        scratch.builder().if_(is_kept, || scratch.store(total, scratch.load(total) + frames));
        scratch.store(FRAMES, 0);
    }
}

/// Defines [`CHUNK`].
pub fn define_driver(g: &Generator<'_>, chunk: &Imported, ticket: u32) {
    let extended = define_extended(g, chunk.step);
    let save_registers = define_save_registers(g);
    let trigger = g.trigger.expect("a chunk is loaded for a trigger");
    g.module.program(CHUNK, trigger.program_type(), |b, context| {
        let claimed @ ScratchSlot { slot, scratch } = slot::own(g, b);
        // The array entry may have been given to another binary's chunk since the route was read.
        b.if_(scratch.load(field!(Scratch, handoff.route.ticket)).eq(ticket).likely(), || {
            let address = scratch.load(field!(Scratch, walk.address));
            let word = b.call(chunk.find, (address - scratch.load(field!(Scratch, mapping.bias)),));
            cache::add(g, scratch, word, FROM_CHUNK, || {});
            b.if_((word & KIND_MASK).eq(RuleKind::Extended as u8).unlikely(), || {
                b.if_(scratch.load(field!(Scratch, walk.depth)).eq(0), || {
                    g.call_with_perf_context(save_registers, Some(context), claimed);
                });
                b.call(extended, (slot, word >> OPERAND_SHIFT));
            });
        });
        scratch.store(field!(Scratch, handoff.returning), context);
        b.tail_call(context, g.map(Map::Programs), WALKER_SLOT);

        scratch.store(field!(Scratch, handoff.returning), 0);
        slot::abandon(g, scratch);
    });
}

/// Defines `extended_frame(slot, operand)`, which unwinds the next frame with the chunk's code for an
/// extended rule, if it can. Only the first frame has more registers than the fast path has.
fn define_extended(g: &Generator<'_>, step: FuncId) -> FuncId {
    let arch = g.config.arch;
    let [pc, sp, fp] = [arch.pc(), arch.sp(), arch.fp()].map(|register| register.0);
    g.slot_function("extended_frame", 1, |b, ScratchSlot { scratch, .. }| {
        b.if_else(
            scratch.load(field!(Scratch, walk.depth)).eq(0),
            || {
                let registers = scratch.at(field!(Scratch, replay.frame.values));
                scratch.at(cell(0)).copy_from(registers, 8 * arch.cells());
                scratch.store(KNOWN, scratch.load(field!(Scratch, replay.frame.known)));
            },
            || {
                scratch.store(cell(pc), next_pc(scratch));
                scratch.store(cell(sp), scratch.load(field!(Scratch, walk.sp)));
                scratch.store(cell(fp), scratch.load(field!(Scratch, walk.fp)));
                let thread = arch.thread_pointer_cell();
                scratch.store(cell(thread), thread_pointer(g, b));
                scratch.store(KNOWN, 1_u64 << pc | 1 << sp | 1 << fp | 1 << thread);
            },
        );
        scratch.store(cell(arch.bias_cell()), scratch.load(field!(Scratch, mapping.bias)));
        scratch.store(field!(Scratch, step_state.address_mask), g.stripped(b.int(-1)));

        let stepped = b.call(step, (b.param(1), scratch.at(field!(Scratch, step_state))));
        let is_signal = b.select(stepped.eq(Stepped::Interrupted as u8), 1, 0);
        b.ret_if(stepped.ne(Stepped::Caller as u8).and(is_signal.eq(0)), 0);
        b.ret_if(!scratch.load(KNOWN).any_bits(1_u64 << fp), 0);
        step_to(g, scratch, [pc, sp, fp].map(|register| scratch.load(cell(register))), is_signal);
        scratch.store(FRAMES, scratch.load(FRAMES) + 1);
        b.ret(0);
    })
}

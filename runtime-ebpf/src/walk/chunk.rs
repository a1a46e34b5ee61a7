//! The `code` engine: the driver that is linked to each chunk, and the tail calls between chunks.
//!
//! The walker starts a sample and tail-calls the chunk that covers its pc. A chunk unwinds frames
//! while the pc stays within it. It then tail-calls the next chunk, or the walker, which continues
//! with the table and counts the stack.
//!
//! A chunk can end a walk only as whole or too deep, and leaves any frame that fails to the walker.
//! It never reads `Map::Tables`, so it needn't be reloaded when that array grows.

use std::mem::size_of;

use ehbpf_compiler::chunk::{self, ELSEWHERE, Imported, PAGE_SHIFT, Stepped};
use ehbpf_compiler::layout::{KIND_MASK, OPERAND_SHIFT, RuleKind};
use ehbpf_compiler::{Arch, Incomplete, Register};
use ehbpf_ir::{Cond, Field, FuncId, Int, Ptr, field};

use crate::generator::scratch::{Scratch, progress};
use crate::generator::{Generator, ScratchSlot, slot};
use crate::layout::{MappingEntry, Route, RouteKey};
use crate::process::space::define_find_mapping;
use crate::walk::memory::StackReader;
use crate::walk::replay::{push_frame, read_frame_record_or_return};
use crate::walk::simple::{MAX_SAVED, for_each_saved, is_in_link};
use crate::{CHUNK, Map, WALKER_SLOT};

/// The kernel allows 33 tail calls in a run. One reaches the walker, and one is needed to return to
/// it.
const MAX_CHUNKS_PER_SAMPLE: u32 = 33 - 2;

/// The `frame` function returns this, instead of a `progress` value, when the chunk should try the
/// next frame too.
const SAME_CHUNK: u32 = u32::MAX >> 1;

const ADDRESS: Field = field!(Scratch, walk.address);
const DEPTH: Field = field!(Scratch, walk.depth);
const KNOWN: Field = field!(Scratch, handoff.state.frame.known);

/// The state that chunks pass to one another, in addition to `WalkState`.
#[repr(C)]
pub struct ChunkHandoff {
    /// The address of the program's context, set while a chunk tail-calls back to the walker. A
    /// program that interrupts this one has a different context, and so won't match.
    returning: u64,
    chunks: u64,
    /// The number of frames that chunks have unwound.
    frames: u64,
    /// The [`Route::ticket`] of the chunk that is being tail-called.
    ticket: u64,
    mapping: MappingEntry,
    /// The depth of the frame whose registers `state` holds.
    state_depth: u64,
    /// For each callee-saved register except fp, the address where it was last saved since
    /// `state_depth`, or 0. Few rules need these registers, so they are read lazily.
    saved_at: [u64; MAX_SAVED],
    state: chunk::StepState,
}

fn cell(cell: u8) -> Field {
    field!(Scratch, handoff.state.frame.values[cell.into()])
}

fn knows(scratch: Ptr<'_>, register: Register) -> Cond {
    scratch.load(KNOWN).any_bits(1_u64 << register.0)
}

/// The part of the walker that enters chunks and resumes after them.
pub struct ChunkDispatch {
    route: FuncId,
}

impl ChunkDispatch {
    /// Defines the routing function. Returns `None` if the trigger has no chunks.
    pub fn define(g: &Generator<'_>) -> Option<Self> {
        (g.config.chunked_trigger() == g.trigger).then(|| Self { route: define_route(g) })
    }

    /// Runs `resume` if the walker was entered from a chunk, in the middle of a sample.
    pub fn on_return<'f>(context: Ptr<'f>, scratch: Ptr<'f>, resume: impl FnOnce()) {
        let is_return = scratch.load(field!(Scratch, handoff.returning)).eq(context.address());
        scratch.builder().if_(is_return, || {
            scratch.store(field!(Scratch, handoff.returning), 0);
            resume();
        });
    }

    /// Tail-calls the chunk that covers the first frame, if it is loaded. The replay must be at
    /// that frame.
    pub fn enter_chunk<'f>(&self, g: &Generator<'_>, context: Ptr<'f>, claimed: ScratchSlot<'f>) {
        let scratch = claimed.scratch;
        scratch.at(field!(Scratch, handoff)).zero(field!(ChunkHandoff, state).offset);
        scratch.store(field!(Scratch, walk.progress), progress::WALKING);
        scratch
            .at(cell(0))
            .copy_from(scratch.at(field!(Scratch, replay.frame.values)), 8 * g.config.arch.cells());
        scratch.store(
            field!(Scratch, handoff.state.address_mask),
            g.stripped(context.builder().int(-1)),
        );
        scratch.store(KNOWN, scratch.load(field!(Scratch, replay.frame.known)));
        jump_to_chunk(g, self.route, context, claimed);
    }

    /// Adds the frames that chunks unwound to `SlotCounters::frames_by_code`, unless the sample's
    /// frames were discarded.
    pub fn tally(scratch: Ptr<'_>) {
        let (status, total) =
            (scratch.load(field!(Scratch, sample.status)), field!(Scratch, tally.frames_by_code));
        let is_kept =
            status.ne(Incomplete::NotReady as u8).and(status.ne(Incomplete::NoRoom as u8));
        let frames = scratch.load(field!(Scratch, handoff.frames));
        scratch.builder().if_(is_kept, || scratch.store(total, scratch.load(total) + frames));
        scratch.store(field!(Scratch, handoff.frames), 0);
    }
}

fn jump_to_chunk<'f>(g: &Generator<'_>, route: FuncId, context: Ptr<'f>, claimed: ScratchSlot<'f>) {
    let b = context.builder();
    let next = b.call(route, (claimed.slot,));
    b.if_(next.ne(WALKER_SLOT), || b.tail_call(context, g.map(Map::Programs), next));
}

/// Defines `route(slot)`, which returns the index in `Map::Programs` of the chunk for the walk's
/// next frame, or else the walker's index.
fn define_route(g: &Generator<'_>) -> FuncId {
    let find_mapping = define_find_mapping(g, "route_mapping");
    g.slot_function("route", 0, |b, ScratchSlot { scratch, .. }| {
        let chunks = scratch.load(field!(Scratch, handoff.chunks));
        b.ret_if(chunks.ge(MAX_CHUNKS_PER_SAMPLE), WALKER_SLOT);
        scratch.store(field!(Scratch, handoff.chunks), chunks + 1);

        let (address, mapping) =
            (scratch.load(ADDRESS), scratch.at(field!(Scratch, handoff.mapping)));
        b.if_(is_outside(mapping, address), || {
            let layout = g.current_layout(scratch);
            b.ret_if(layout.eq(0), WALKER_SLOT);
            let found = b.call(find_mapping, (layout, address));
            mapping.copy_from(g.directory(found), size_of::<MappingEntry>());
            b.ret_if(is_outside(mapping, address), WALKER_SLOT);
        });
        let key = b.slot(size_of::<RouteKey>());
        key.store(field!(RouteKey, binary), mapping.load(field!(MappingEntry, binary)));
        key.store(
            field!(RouteKey, page),
            (address - mapping.load(field!(MappingEntry, bias))) >> PAGE_SHIFT,
        );
        let route = b.lookup(g.map(Map::Routes), key);
        b.ret_if(route.is_null(), WALKER_SLOT);
        scratch.store(field!(Scratch, handoff.ticket), route.load(field!(Route, ticket)));
        b.ret(route.load(field!(Route, slot)));
    })
}

fn is_outside<'f>(mapping: Ptr<'f>, address: Int<'f>) -> Cond {
    address
        .lt(mapping.load(field!(MappingEntry, start)))
        .or(address.ge(mapping.load(field!(MappingEntry, end))))
}

/// Defines [`CHUNK`].
pub fn define_driver(g: &Generator<'_>, chunk: &Imported, ticket: u32) {
    let (route, frame) = (define_route(g), define_frame(g, chunk));
    let trigger = g.trigger.expect("a chunk is loaded for a trigger");
    g.module.program(CHUNK, trigger.program_type(), |b, context| {
        let claimed = slot::own(g, b);
        let scratch = claimed.scratch;
        // The array entry may have been given to another binary's chunk since the route was read.
        b.if_(scratch.load(field!(Scratch, handoff.ticket)).eq(ticket), || {
            g.repeat(
                "frames",
                g.config.max_depth + 1,
                claimed,
                |b, ScratchSlot { slot, scratch }| {
                    let progress = b.call(frame, (slot,));
                    b.ret_if(progress.eq(SAME_CHUNK), 0);
                    scratch.store(field!(Scratch, walk.progress), progress);
                    b.ret(1);
                },
            );
            scratch.store(field!(Scratch, handoff.frames), scratch.load(DEPTH));
            b.if_(scratch.load(field!(Scratch, walk.progress)).eq(progress::WALKING), || {
                jump_to_chunk(g, route, context, claimed)
            });
        });
        scratch.store(field!(Scratch, handoff.returning), context);
        b.tail_call(context, g.map(Map::Programs), WALKER_SLOT);

        // The tail call failed because the walker has been removed, as at the end of a recording.
        scratch.store(field!(Scratch, handoff.returning), 0);
        scratch.store(field!(Scratch, handoff.frames), 0);
        scratch.atomic_add(field!(Scratch, tally.lost), 1);
        slot::release(scratch);
        b.ret(trigger.result());
    });
}

/// Defines `frame(slot)`, which unwinds the next frame if this chunk covers it. It returns
/// [`SAME_CHUNK`] or the walk's `progress`.
fn define_frame(g: &Generator<'_>, chunk: &Imported) -> FuncId {
    let memory = StackReader::define(g);
    let extended = define_extended(g, memory, chunk.step);
    let arch = g.config.arch;
    g.slot_function("frame", 0, |b, claimed| {
        let ScratchSlot { slot, scratch } = claimed;
        let (address, mapping) =
            (scratch.load(ADDRESS), scratch.at(field!(Scratch, handoff.mapping)));
        b.ret_if(scratch.load(DEPTH).ge(g.config.max_depth).unlikely(), Incomplete::TooDeep as u32);
        b.ret_if(is_outside(mapping, address).unlikely(), progress::WALKING);
        let word = b.call(chunk.find, (address - mapping.load(field!(MappingEntry, bias)),));
        let (kind, operand) = (word & KIND_MASK, word >> OPERAND_SHIFT);

        let sp = scratch.load(field!(Scratch, walk.sp));
        let base = b.var(sp);
        b.switch(kind, |rule| {
            rule.case(RuleKind::Sp as u8, || {});
            rule.case(RuleKind::Fp as u8, || base.set(scratch.load(field!(Scratch, walk.fp))));
            rule.case(ELSEWHERE.0, || b.ret(progress::WALKING));
            rule.case(RuleKind::Extended as u8, || b.ret(b.call(extended, (slot, operand))));
            b.ret_if(kind.ne(RuleKind::Outermost as u8), progress::REPLAYING);
            push_frame(g, scratch, address);
            b.ret(progress::WHOLE);
        });
        let cfa = g.untagged(base + operand);
        let may_stay = arch.link().map(|_| cfa.eq(sp).and(is_in_link(word)));
        let is_wrong = may_stay.map_or(cfa.le(sp), |may_stay| cfa.le(sp).and(!may_stay));
        b.ret_if(is_wrong.unlikely(), progress::REPLAYING);

        let fp = b.var(scratch.load(field!(Scratch, walk.fp)));
        let pc = read_frame_record_or_return(
            g,
            memory,
            claimed,
            word,
            cfa,
            progress::REPLAYING,
            |saved| fp.set(saved),
        );
        if let Some(link) = arch.link() {
            b.if_(is_in_link(word), || {
                let is_behind =
                    scratch.load(field!(Scratch, handoff.state_depth)).ne(scratch.load(DEPTH));
                b.ret_if(is_behind.or(!knows(scratch, link)), progress::REPLAYING);
                pc.set(scratch.load(cell(link.0)));
            });
        }
        let pc = g.stripped(pc.get());
        b.ret_if(pc.eq(0).unlikely(), progress::REPLAYING);

        push_frame(g, scratch, scratch.load(ADDRESS));
        scratch.store(ADDRESS, pc - 1);
        scratch.store(field!(Scratch, walk.sp), cfa);
        scratch.store(field!(Scratch, walk.fp), fp);
        for_each_saved(arch, word, cfa, |index, _, place| {
            scratch.store(field!(Scratch, handoff.saved_at[index]), place)
        });
        b.ret(SAME_CHUNK);
    })
}

/// Defines `extended_frame(slot, operand)`, which unwinds a frame with the chunk's code for an
/// extended rule.
fn define_extended(g: &Generator<'_>, memory: StackReader, step: FuncId) -> FuncId {
    let arch = g.config.arch;
    g.slot_function("extended_frame", 1, |b, claimed| {
        let scratch = claimed.scratch;
        b.if_(scratch.load(field!(Scratch, handoff.state_depth)).ne(scratch.load(DEPTH)), || {
            catch_up(arch, memory, claimed)
        });
        scratch.store(cell(arch.bias_cell()), scratch.load(field!(Scratch, handoff.mapping.bias)));

        let pc = scratch.load(cell(arch.pc().0));
        let stepped = b.call(step, (b.param(1), scratch.at(field!(Scratch, handoff.state))));
        b.ret_if(stepped.eq(Stepped::Declined as u8), progress::REPLAYING);
        let (frame, next) = (b.var(scratch.load(ADDRESS)), b.var(scratch.load(cell(arch.pc().0))));
        // A signal trampoline's frame keeps its exact pc. Nothing called it, so the byte before
        // belongs to another function.
        b.if_else(stepped.eq(Stepped::Interrupted as u8), || frame.set(pc), || next.set(next - 1));
        push_frame(g, scratch, frame.get());
        b.ret_if(stepped.eq(Stepped::Outermost as u8), progress::WHOLE);
        b.ret_if(!knows(scratch, arch.fp()), progress::REPLAYING);

        scratch.store(ADDRESS, next);
        scratch.store(field!(Scratch, walk.sp), scratch.load(cell(arch.sp().0)));
        scratch.store(field!(Scratch, walk.fp), scratch.load(cell(arch.fp().0)));
        scratch.store(field!(Scratch, handoff.state_depth), scratch.load(DEPTH));
        b.ret(SAME_CHUNK);
    })
}

/// Updates the registers in `ChunkHandoff::state` to the walk's current frame, after frames with
/// simple rules.
fn catch_up(arch: Arch, memory: StackReader, claimed: ScratchSlot<'_>) {
    let (b, scratch) = (claimed.slot.builder(), claimed.scratch);
    scratch.store(KNOWN, scratch.load(KNOWN) & arch.preserved_cells());
    scratch.store(cell(arch.pc().0), scratch.load(ADDRESS) + 1);
    scratch.store(cell(arch.sp().0), scratch.load(field!(Scratch, walk.sp)));
    scratch.store(cell(arch.fp().0), scratch.load(field!(Scratch, walk.fp)));
    for (index, register) in arch.callee_saved()[1..].iter().enumerate() {
        let saved_at = field!(Scratch, handoff.saved_at[index]);
        let place = scratch.load(saved_at);
        b.if_(place.ne(0), || {
            scratch.store(saved_at, 0);
            scratch.store(KNOWN, scratch.load(KNOWN) & !(1_u64 << register.0));
            b.if_(memory.try_read(claimed, place).eq(0), || {
                scratch.store(cell(register.0), scratch.load(field!(Scratch, replay.value)));
                scratch.store(KNOWN, scratch.load(KNOWN) | 1_u64 << register.0);
            });
        });
    }
}

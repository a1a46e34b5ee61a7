//! Finds the sampled thread's states in the interpreters' lists of threads.
//!
//! The lists are the same with any C library and on any architecture, unlike thread-local storage. They
//! also have the state of a thread that has released the GIL, and each state of one in a subinterpreter.

use std::ops::Range;

use ehbpf_compiler::Incomplete;
use ehbpf_cpython::{CFRAME_FRAME, CFRAME_PREVIOUS_3_12, MAX_THREAD_DESCRIPTOR_BYTES, ThreadState};
use ehbpf_ir::{Cond, FuncId, Int, Ptr, field};

use super::state::{CACHED_THREADS, Reading, Shared, step};
use super::{Python, code, frames};
use crate::generator::ScratchSlot;
use crate::generator::scratch::Scratch;
use crate::layout::RUNTIME_SHIFT;
use crate::walk::short_cut::thread_pointer;

/// Returns the thread's entry of [`Shared::threads`].
fn cached_state<'f>(p: &Python<'_>, scratch: Ptr<'f>) -> Ptr<'f> {
    let index = scratch.load(field!(Scratch, sample.tid)) & (CACHED_THREADS - 1);
    p.shared(index).element(field!(Shared, threads[0]), index)
}

/// Tests whether an address of the process is in this range of the interpreter's ELF addresses.
fn is_within<'f>(p: &Python<'_>, scratch: Ptr<'f>, address: Int<'f>, code: &Range<u64>) -> Cond {
    let runtime = scratch.load(field!(Scratch, sample.runtime)) & ((1_u64 << RUNTIME_SHIFT) - 1);
    let offset = address - runtime + p.description.runtime.wrapping_sub(code.start);
    offset.lt(code.end.saturating_sub(code.start))
}

/// Tests whether the sampled pc is near the start of the evaluator.
fn is_in_prologue(p: &Python<'_>, scratch: Ptr<'_>) -> Cond {
    const PROLOGUE_BYTES: u64 = 512;
    let Range { start, end } = p.description.evaluator;
    let (pc, prologue) = (
        scratch.load(field!(Scratch, frames[0])),
        start..end.min(start.saturating_add(PROLOGUE_BYTES)),
    );
    scratch.load(field!(Scratch, walk.depth)).ne(0).and(is_within(p, scratch, pc, &prologue))
}

/// Defines `begin_python(slot, runtime)`, which sets a sample's first step.
pub fn define_begin(p: &Python<'_>, open: FuncId) -> FuncId {
    p.function("begin_python", 1, |ScratchSlot { slot, scratch }, reading| {
        let (b, object) = (slot.builder(), reading.at(field!(Reading, object)));
        reading.store(field!(Reading, step), step::DONE);
        b.ret_if(p.read(object, 16, b.param(1) + p.layout.interpreters).ne(0), 0);
        let (newest, main) = (object.load64(0), object.load64(8));
        reading.store(field!(Reading, interpreter), newest);
        reading.store(field!(Reading, has_one_interpreter), b.select(newest.eq(main), 1, 0));
        reading.store(field!(Reading, searched), 0);
        reading.store(field!(Reading, thread_pointer), p.g.untagged(thread_pointer(p.g, b)));
        frames::begin(p, reading);
        code::begin(p, scratch, reading);

        b.if_(reading.load(field!(Reading, has_one_interpreter)).ne(0), || {
            let (tid, last) =
                (scratch.load(field!(Scratch, sample.tid)), field!(Reading, last_state));
            // The shared table is on a page of its own, which is cold.
            b.if_(tid.ne(reading.load(field!(Reading, last_tid))), || {
                reading.store(field!(Reading, last_tid), tid);
                reading.store(last, cached_state(p, scratch).load64(0));
            });
            let cached = reading.load(last);
            b.if_(cached.ne(0), || b.ret_if(b.call(open, (slot, cached)).eq(0), 0));
        });
        reading.store(field!(Reading, thread), 0);
        // A snapshot's native frames aren't known yet.
        let is_snapshot =
            scratch.load(field!(Scratch, sample.status)).eq(Incomplete::NotReady as u8);
        reading.store(field!(Reading, step), b.select(is_snapshot, step::THREADS, step::NATIVES));
        b.ret(0);
    })
}

/// Defines `search_python(slot)`, which looks at one native frame, interpreter or thread state.
pub fn define_search(p: &Python<'_>, open: FuncId) -> FuncId {
    p.function("search_python", 0, |ScratchSlot { slot, scratch }, reading| {
        let (b, searched) = (slot.builder(), reading.load(field!(Reading, searched)));
        let stop_if = |condition| {
            b.if_(condition, || {
                reading.store(field!(Reading, step), step::DONE);
                b.ret(0);
            })
        };
        reading.store(field!(Reading, searched), searched + 1);

        b.if_(reading.load(field!(Reading, step)).eq(step::NATIVES), || {
            let depth = scratch.load(field!(Scratch, walk.depth));
            stop_if(searched.ge(depth).or(searched.ge(p.g.config.max_depth)));
            let frame = scratch.element(field!(Scratch, frames[0]), searched).load64(0);
            b.if_(is_within(p, scratch, frame, &p.description.text), || {
                reading.store(field!(Reading, step), step::THREADS);
                reading.store(field!(Reading, searched), 0);
            });
            b.ret(0);
        });

        stop_if(searched.ge(ThreadState::MAX_LISTED));
        let state = reading.load(field!(Reading, thread));
        b.if_(state.eq(0), || {
            let (interpreter, links) =
                (reading.load(field!(Reading, interpreter)), p.layout.interpreter);
            stop_if(interpreter.eq(0));
            reading.store(field!(Reading, thread), p.word(interpreter + links.threads));
            reading.store(field!(Reading, interpreter), p.word(interpreter + links.next));
            b.ret(0);
        });
        b.if_(b.call(open, (slot, state)).eq(0), || {
            cached_state(p, scratch).store64(0, state);
            reading.store(field!(Reading, last_state), state);
        });
        b.ret(0);
    })
}

/// Defines `open_state(slot, address)`. If the thread state there is this thread's and has frames, it
/// starts on their chain and returns 0. A state that has been freed has none.
pub fn define_open(p: &Python<'_>) -> FuncId {
    p.function("open_state", 1, |ScratchSlot { slot, scratch }, reading| {
        let (b, fields, state) =
            (slot.builder(), p.layout.thread, reading.at(field!(Reading, object)));
        // A failed read leaves zeros, which end the list.
        p.read(state, p.layout.thread_bytes(), b.param(1));
        reading.store(field!(Reading, thread), state.load64(fields.next));
        let distance =
            reading.load(field!(Reading, thread_pointer)) - p.g.untagged(state.load64(fields.id));
        b.ret_if(distance.ge(MAX_THREAD_DESCRIPTOR_BYTES), 1);

        let first = state.load64(fields.frame);
        let frame = match p.layout.minor {
            11 => p.word(first + CFRAME_FRAME),
            12 => p.word(first),
            _ => first,
        };
        let frame = b.var(frame);
        if p.layout.minor == 12 {
            reading.store(field!(Reading, record), first);
            reading.store(field!(Reading, outer_record), 0);
            b.if_(is_in_prologue(p, scratch).unlikely(), || {
                reading.store(field!(Reading, outer_record), p.word(first + CFRAME_PREVIOUS_3_12));
                b.if_(frame.eq(0), || frame.set(frames::leave_unfilled_record(p, reading)));
            });
        }
        b.ret_if(frame.eq(fields.base_frame.map_or(b.int(0), |base| state.load64(base))), 1);
        frames::start_chain(reading, frame.get());
        if p.layout.minor == 11 {
            frames::enter_record(p, reading, first);
        }
        b.ret(0);
    })
}

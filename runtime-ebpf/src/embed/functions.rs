//! The BPF functions that `ehbpf.h` declares. None takes a program's context, so any type of
//! program can call them.

use std::mem::size_of;

use ehbpf_compiler::Incomplete;
use ehbpf_ir::{Helper, Int, Linkage, Param, field};

use super::results::{Errno, STATUS_SHIFT};
use super::state;
use crate::Map;
use crate::generator::scratch::Scratch;
use crate::generator::slot::{self, NO_SLOT, Slots};
use crate::generator::{Generator, ScratchSlot, on_stack};
use crate::layout::{KERNEL_FRAMES, Spec};
use crate::trigger::usdt;
use crate::walk::Unwind;
use crate::walk::begin::task_registers;

/// The last iteration may run past the user frames, into the space reserved for kernel frames.
const FRAMES_PER_TURN: usize = 16;
const _: () = assert!(FRAMES_PER_TURN <= KERNEL_FRAMES);

pub fn define(g: &Generator<'_>) {
    define_slots(g);
    define_unwind(g);
    define_usdt(g);
}

/// Looks up a scratch slot by its index, which is how the header refers to it. Emits a return if
/// the index is out of range.
fn numbered_slot_or_return<'f>(g: &Generator<'_>, number: Int<'f>) -> ScratchSlot<'f> {
    g.slot_or_return(number * g.config.scratch_bytes())
}

fn define_slots(g: &Generator<'_>) {
    let (state, slots) = (g.module.map(state::state_map()), Slots::define(g));
    // `claim()` returns a slot's index or a negative errno. The state is checked first, because an
    // object that was generated with other sizes must not touch the slots.
    g.function("claim", 0, |b| {
        state::check(g.config, b.map_value(state));
        let slot = slots.claim(g, b);
        b.ret_if(slot.eq(NO_SLOT).unlikely(), Errno::EBUSY.result());
        b.ret(slot / g.config.scratch_bytes());
    });
    g.function("release", 1, |b| {
        slot::release(g, numbered_slot_or_return(g, b.param(0)).scratch);
        b.ret(0);
    });
    // `frames(slot)` returns the kernel address of the slot's frames. The verifier allows only a
    // scalar to be returned, so the pointer is copied through a helper.
    g.function("frames", 1, |b| {
        let frames = numbered_slot_or_return(g, b.param(0)).scratch.at(field!(Scratch, frames));
        let (pointer, number) = (b.slot(8), b.slot(8));
        pointer.store64(0, frames);
        b.call(Helper::ProbeReadKernel, (number, 8, pointer));
        b.ret(number.load64(0));
    });
}

/// Defines `unwind(slot, skip, room)`, which walks the current thread's stack. Its result holds the
/// stack's status and the number of frames after the first `skip`, which is at most `room`.
fn define_unwind(g: &Generator<'_>) {
    let unwind = Unwind::define(g);
    let begin = g.slot_function("begin", 0, |b, claimed| b.ret(unwind.begin(g, None, claimed)));
    g.function("unwind", 3, |b| {
        // Packing both arguments leaves fewer values to spill across the walk, which saves BPF
        // stack for the caller.
        let wanted = b.param(1) << 32 | b.param(2);
        let claimed @ ScratchSlot { scratch, .. } = numbered_slot_or_return(g, b.param(0));
        let status = b.var(b.call(begin, (claimed.slot,)));
        unwind.run(g, None, claimed, status);

        let (skip, room) = (wanted >> 32, wanted.low32());
        let depth = scratch.load(field!(Scratch, walk.depth));
        b.ret_if(depth.lt(skip), Errno::EFAULT.result());
        let count = b.var(depth - skip);
        b.if_(count.gt(room), || {
            count.set(room);
            status.set(Incomplete::TooDeep as u32);
        });
        let result = status << STATUS_SHIFT | count;
        convert_to_return_addresses(g, claimed, skip + count);
        b.ret(result);
    });
}

/// Converts the frames to return addresses, as `bpf_get_stack` reports them.
///
/// The walk stores lookup addresses, which are return addresses minus one. A frame that a signal
/// interrupted is incremented too, so a consumer that subtracts one finds the right instruction.
fn convert_to_return_addresses<'f>(
    g: &Generator<'_>,
    ScratchSlot { slot, scratch }: ScratchSlot<'f>,
    count: Int<'f>,
) {
    let b = slot.builder();
    let turns = (count + (FRAMES_PER_TURN - 1)) / FRAMES_PER_TURN;
    b.bpf_loop("add_ones", turns, on_stack(slot), |b, turn, data| {
        let (scratch, first) =
            (g.slot_or_return(data.load64(0)).scratch, turn.low32() * FRAMES_PER_TURN);
        b.ret_if(first.ge(g.config.max_depth), 1);
        let frames = scratch.element(field!(Scratch, frames[0]), first);
        for offset in (0..FRAMES_PER_TURN).map(|frame| 8 * frame) {
            frames.store64(offset, frames.load64(offset) + 1);
        }
        b.ret(0);
    });
    // The first frame is an exact pc, so undo its increment unless the result is the thread's saved
    // pc.
    let (pc, first) =
        (task_registers(b).load(g.abi().saved(g.config.arch.pc())), field!(Scratch, frames[0]));
    b.if_(scratch.load(first).ne(pc), || scratch.store(first, scratch.load(first) - 1));
}

fn define_usdt(g: &Generator<'_>) {
    // `usdt_count(cookie)` returns the probe's number of arguments.
    g.function("usdt_count", 1, |b| {
        let (id, specs) = (usdt::spec_id(b.param(0)), g.config.sizes.specs);
        b.ret_if(id.eq(0).or(id.ge(specs)), Errno::ESRCH.result());
        let spec = b.map_value(g.map(Map::Specs)) + (id & (specs - 1)) * size_of::<Spec>();
        b.ret(spec.load(field!(Spec, count)));
    });
    // `usdt_argument(cookie, number, value)` reads one argument. A uprobe's context is the thread's
    // saved registers, so it needn't be passed in.
    let params = [Param::Int, Param::Int, Param::Memory(8)];
    g.module.function("usdt_argument", Linkage::Global, &params, |b| {
        let value = b.ptr_param(2);
        b.ret_if(value.is_null(), Errno::EINVAL.result());
        b.ret(usdt::read_argument(g, task_registers(b), b.param(0), b.param(1), value));
    });
}

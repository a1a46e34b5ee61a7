//! The functions that `ehbpf.h` declares. Each takes and gives only numbers, so any type of
//! program can call it.

use std::mem::size_of;

use ehbpf_compiler::Incomplete;
use ehbpf_ir::{Helper, Int, Linkage, Param, field};

use super::results::{Failure, STATUS_SHIFT};
use super::state;
use crate::Map;
use crate::generator::scratch::Scratch;
use crate::generator::slot::{self, NO_SLOT, Slots};
use crate::generator::{Cpu, Generator, on_stack};
use crate::layout::{KERNEL_FRAMES, Spec};
use crate::trigger::usdt;
use crate::walk::Unwind;
use crate::walk::begin::task_registers;

/// The last turn may run past the frames, into the room for the kernel's.
const FRAMES_PER_TURN: usize = 16;
const _: () = assert!(FRAMES_PER_TURN <= KERNEL_FRAMES);

pub fn define(g: &Generator<'_>) {
    define_slots(g);
    define_unwind(g);
    define_usdt(g);
}

/// The header knows a slot by its number. Returns from the function if there is no such slot.
fn numbered<'f>(g: &Generator<'_>, number: Int<'f>) -> Cpu<'f> {
    g.cpu(number * g.config.scratch_bytes())
}

fn define_slots(g: &Generator<'_>) {
    let (state, slots) = (g.module.map(state::state_map()), Slots::define(g));
    // `()`: a slot's number, or a failure. An object of other sizes must not touch the slots.
    g.function("claim", 0, |b| {
        state::check(g.config, b.map_value(state));
        let slot = slots.claim(g, b);
        b.ret_if(slot.eq(NO_SLOT).unlikely(), Failure::EBUSY.result());
        b.ret(slot / g.config.scratch_bytes());
    });
    g.function("release", 1, |b| {
        slot::release(numbered(g, b.param(0)).scratch);
        b.ret(0);
    });
    // `(slot)`: the kernel's address of its frames. The verifier lets only a number be returned.
    g.function("frames", 1, |b| {
        let frames = numbered(g, b.param(0)).scratch.at(field!(Scratch, frames));
        let (pointer, number) = (b.slot(8), b.slot(8));
        pointer.store64(0, frames);
        b.call(Helper::ProbeReadKernel, (number, 8, pointer));
        b.ret(number.load64(0));
    });
}

/// `(slot, skip, room)`: takes the current thread's stack. It gives how many frames after the
/// skipped ones fit in the room, and the status.
fn define_unwind(g: &Generator<'_>) {
    let unwind = Unwind::define(g);
    g.function("unwind", 3, |b| {
        // Two registers fewer to keep across the walk mean less of the caller's stack.
        let wanted = b.param(1) << 32 | b.param(2);
        let cpu @ Cpu { scratch, .. } = numbered(g, b.param(0));
        let status = b.var(unwind.begin(g, None, cpu));
        unwind.run(g, None, cpu, status);

        let (skip, room) = (wanted >> 32, wanted.low32());
        let depth = scratch.load(field!(Scratch, walk.depth));
        b.ret_if(depth.lt(skip), Failure::EFAULT.result());
        let count = b.var(depth - skip);
        b.if_(count.gt(room), || {
            count.set(room);
            status.set(Incomplete::TooDeep as u32);
        });
        let result = status << STATUS_SHIFT | count;
        as_the_helper_gives_them(g, cpu, skip + count);
        b.ret(result);
    });
}

/// The runtime keeps the address to look up, which is a return address less one. A frame that a
/// signal interrupted gets one added too, so whoever takes it off again finds the right place.
fn as_the_helper_gives_them<'f>(g: &Generator<'_>, Cpu { slot, scratch }: Cpu<'f>, count: Int<'f>) {
    let b = slot.builder();
    let turns = (count + (FRAMES_PER_TURN - 1)) / FRAMES_PER_TURN;
    b.bpf_loop("add_ones", turns, on_stack(slot), |b, turn, data| {
        let (scratch, first) = (g.cpu(data.load64(0)).scratch, turn.low32() * FRAMES_PER_TURN);
        b.ret_if(first.ge(g.config.max_depth), 1);
        let frames = scratch.element(field!(Scratch, frames[0]), first);
        for offset in (0..FRAMES_PER_TURN).map(|frame| 8 * frame) {
            frames.store64(offset, frames.load64(offset) + 1);
        }
        b.ret(0);
    });
    // The first is the pc itself, unless the thread is in a system call.
    let (pc, first) =
        (task_registers(b).load(g.abi().saved(g.config.arch.pc())), field!(Scratch, frames[0]));
    b.if_(scratch.load(first).ne(pc), || scratch.store(first, scratch.load(first) - 1));
}

fn define_usdt(g: &Generator<'_>) {
    // `(cookie)`
    g.function("usdt_count", 1, |b| {
        let (id, specs) = (usdt::spec_id(b.param(0)), g.config.sizes.specs);
        b.ret_if(id.eq(0).or(id.ge(specs)), Failure::ESRCH.result());
        let spec = b.map_value(g.map(Map::Specs)) + (id & (specs - 1)) * size_of::<Spec>();
        b.ret(spec.load(field!(Spec, count)));
    });
    // `(cookie, number, value)`. A uprobe's context is the thread's saved registers.
    let params = [Param::Int, Param::Int, Param::Memory(8)];
    g.module.function("usdt_argument", Linkage::Global, &params, |b| {
        let value = b.ptr_param(2);
        b.ret_if(value.is_null(), Failure::EINVAL.result());
        b.ret(usdt::read_argument(g, task_registers(b), b.param(0), b.param(1), value));
    });
}

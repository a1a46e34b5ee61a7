//! Time off CPU. A thread's stack is taken as it leaves, and credited with the time when it is back.

use std::mem::size_of;

use ehbpf_compiler::ir::{Builder, FuncId, Helper, Int, Ptr, Width, field};

use crate::Map;
use crate::generator::{Generator, on_stack};
use crate::kernel::{current_task, member};
use crate::layout::{Blocked, Control};
use crate::scratch::Scratch;
use crate::slot::{self, NO_SLOT, Slots};
use crate::task::EXITING;

/// The arguments of `sched_switch`.
const IS_PREEMPTED: usize = 0;
const NEXT: usize = 16;
const STATE: usize = 24;

/// Whole microseconds of the clock, so that rounding errors don't add up.
fn now<'f>(b: &'f Builder<'f>) -> Int<'f> {
    b.call(Helper::KtimeGetNs, ()) / 1000
}

/// Credits the thread that comes on, if we saw it leave. `credit` is `count`'s function.
pub fn switch_in(g: &Generator<'_>, arguments: Ptr<'_>, slots: Slots, credit: FuncId) {
    let b = arguments.builder();
    let thread = on_stack(arguments.load64(NEXT));
    let blocked = b.lookup(g.map(Map::Blocked), thread);
    b.if_(!blocked.is_null(), || {
        let (hash, since) =
            (blocked.load(field!(Blocked, hash)), blocked.load(field!(Blocked, since)));
        b.call(Helper::MapDeleteElem, (g.map(Map::Blocked), thread));
        let (time, slot) = (now(b) - since, slots.claim(g, b));
        b.if_else(
            slot.eq(NO_SLOT),
            || g.count_unplaced(b.int(0), b.int(0), time),
            || {
                b.call(credit, (slot, hash, time));
                slot::release(g.cpu(slot).scratch);
            },
        );
    });
}

/// Returns from the program unless the time of the thread that leaves is to be counted.
pub fn filter(g: &Generator<'_>, arguments: Ptr<'_>) {
    let b = arguments.builder();
    // Wall time has the wait for a CPU too.
    if g.config.triggers.len() == 1 {
        let is_runnable =
            arguments.load64(IS_PREEMPTED).any_bits(0xff).or(arguments.load64(STATE).low32().eq(0));
        b.ret_if(is_runnable, 0);
    }
    let is_idle = g.task_field(b, member!(task_pid), Width::U32).eq(0);
    b.ret_if(is_idle.or(g.task_field(b, member!(task_flags), Width::U32).any_bits(EXITING)), 0);
}

/// Remembers the stack that has just been counted.
pub fn switch_out(g: &Generator<'_>, scratch: Ptr<'_>) {
    let b = scratch.builder();
    let blocked = b.slot(size_of::<Blocked>());
    blocked.store(field!(Blocked, hash), scratch.load(field!(Scratch, sample.hash)));
    blocked.store(field!(Blocked, since), now(b));
    let thread = on_stack(current_task(b));
    let error = b.call(Helper::MapUpdateElem, (g.map(Map::Blocked), thread, blocked, 0));
    b.if_(error.low32().ne(0), || g.control(b).atomic_add(field!(Control, untracked), 1));
}

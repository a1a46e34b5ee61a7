//! Works out how many periods of CPU time a tick of the clock stands for.
//!
//! A CPU's clock is several timers, and those that expire while a sample is being taken fire
//! straight after it. The sampled thread is charged for that time, so its stack gets their ticks.
//! They are counted without walking the stack again, or slow walks would leave the thread no time
//! to run.

use ehbpf_ir::{FuncId, Helper, Int, Ptr, field};

use crate::generator::scratch::Scratch;
use crate::generator::{Generator, ScratchSlot, slot};
use crate::kernel::current_task;
use crate::{Clock, SampleWeight, Trigger};

/// No walk takes this long. Any time beyond it was stolen by a hypervisor.
const LONGEST_WALK_NS: u64 = 20_000_000;

#[repr(C)]
pub struct Ticks {
    /// When the sample began.
    start: u64,
    /// A tick before this time and at the same `place` counts the previous sample again.
    repeats_until: u64,
    /// The task that the sample interrupted, and its pc and sp.
    place: [u64; 3],
}

fn clock(g: &Generator<'_>) -> Option<Clock> {
    g.config.clock.filter(|_| g.trigger == Some(Trigger::PerfEvent))
}

/// Starts timing a sample, and must be called as soon as the slot is claimed. If the thread hasn't
/// moved since the slot's last sample, the emitted code counts that sample again with `count` and
/// returns from the program.
pub fn begin<'f>(g: &Generator<'_>, context: Ptr<'f>, claimed: ScratchSlot<'f>, count: FuncId) {
    let (b, scratch, until) =
        (context.builder(), claimed.scratch, field!(Scratch, ticks.repeats_until));
    scratch.store(field!(Scratch, sample.samples), 1);
    let Some(clock) = clock(g) else {
        if g.config.clock.is_some() {
            scratch.store(until, 0);
        }
        return;
    };
    let (now, arch) = (b.call(Helper::KtimeGetNs, ()), g.config.arch);
    let [pc, sp] = [arch.pc(), arch.sp()].map(|register| context.load(g.abi().saved(register)));
    let place = [
        (field!(Scratch, ticks.place[0]), current_task(b)),
        (field!(Scratch, ticks.place[1]), pc),
        (field!(Scratch, ticks.place[2]), sp),
    ];
    b.block(|walk| {
        walk.break_if(now.ge(scratch.load(until)));
        place.into_iter().for_each(|(last, value)| walk.break_if(scratch.load(last).ne(value)));
        set_periods(g, scratch, b.int(clock.periods_per_tick));
        b.call(count, (claimed.slot,));
        tally(scratch, 0);
        slot::release(scratch);
        b.ret(Trigger::PerfEvent.result());
    });
    scratch.store(field!(Scratch, ticks.start), now);
    scratch.store(until, 0);
    place.into_iter().for_each(|(last, value)| scratch.store(last, value));
}

/// Defines `weigh(slot, can_repeat)`, which sets the sample's `samples` and `weight` after its
/// walk. `can_repeat` says that the frames will stay in the slot, to be counted again.
///
/// Returns `None` unless the trigger is a clock.
pub fn define_weigh(g: &Generator<'_>) -> Option<FuncId> {
    let clock = clock(g)?;
    Some(g.slot_function("weigh", 1, |b, ScratchSlot { scratch, .. }| {
        let now = b.call(Helper::KtimeGetNs, ());
        let taken = now - scratch.load(field!(Scratch, ticks.start));
        let taken = b.select(taken.lt(LONGEST_WALK_NS), taken, LONGEST_WALK_NS);
        b.if_(b.param(1).ne(0), || {
            scratch.store(field!(Scratch, ticks.repeats_until), now + (taken >> 1));
        });
        // A timer that expires twice during one walk fires only once, so add the ticks that were
        // missed.
        let (ticks, round) = (b.var(1), clock.timer_period_ns());
        b.if_(taken.gt(round).unlikely(), || ticks.set((taken - round) / clock.tick_ns() + 1));
        set_periods(g, scratch, ticks * clock.periods_per_tick);
        b.ret(0);
    }))
}

fn set_periods<'f>(g: &Generator<'_>, scratch: Ptr<'f>, periods: Int<'f>) {
    scratch.store(field!(Scratch, sample.samples), periods);
    if let Some(SampleWeight::Constant(weight)) = g.config.weight {
        scratch.store(field!(Scratch, sample.weight), periods * weight);
    }
}

/// Adds a finished sample's periods to its slot's counters. `walks` is 0 for a repeated sample, and
/// otherwise 1.
pub fn tally(scratch: Ptr<'_>, walks: u32) {
    let periods = scratch.load(field!(Scratch, sample.samples));
    scratch.builder().if_(scratch.load(field!(Scratch, sample.pid)).ne(0), || {
        for (sum, more) in [
            (field!(Scratch, tally.periods), periods),
            (field!(Scratch, tally.skipped), periods - walks),
        ] {
            scratch.store(sum, scratch.load(sum) + more);
        }
    });
}

//! Works out how many periods of CPU time a tick of the clock stands for.
//!
//! A CPU's clock is several timers, and those that expire while a sample is being taken fire
//! straight after it. The sampled thread is charged for that time, so its stack gets their ticks.
//! They are counted without walking the stack again, or slow walks would leave the thread no time
//! to run.

use ehbpf_ir::{Field, Helper, Int, Label, Ptr, field};

use crate::generator::Generator;
use crate::generator::scratch::Scratch;
use crate::kernel::current_task;
use crate::{Clock, SampleWeight, Trigger};

/// No walk takes this long. Any time beyond it was stolen by a hypervisor.
const LONGEST_WALK_NS: u64 = 20_000_000;

#[repr(C)]
pub struct Ticks {
    /// When the sample began.
    start: u64,
    /// A tick before this time and at the same `place` counts the previous sample again. It is 0
    /// during a walk.
    repeats_until: u64,
    /// The task that the sample interrupted, and its pc and sp.
    place: [u64; 3],
}

fn clock(g: &Generator<'_>) -> Option<Clock> {
    g.config.clock.filter(|_| g.trigger == Some(Trigger::PerfEvent))
}

/// Starts timing a sample, and must be called as soon as the slot is claimed. If the thread hasn't
/// moved since the slot's last sample, the emitted code jumps to `repeat`, to count that sample again.
pub fn begin<'f>(g: &Generator<'_>, context: Ptr<'f>, scratch: Ptr<'f>, repeat: Label<'f>) {
    let (b, until) = (context.builder(), field!(Scratch, ticks.repeats_until));
    scratch.store(field!(Scratch, sample.samples), 1);
    let Some(clock) = clock(g) else {
        if g.config.clock.is_some() {
            scratch.store(until, 0);
        }
        return;
    };
    let (now, arch) = (b.call(Helper::KtimeGetNs, ()), g.config.arch);
    scratch.store(field!(Scratch, ticks.start), now);
    let task = current_task(b);
    let [pc, sp] = [arch.pc(), arch.sp()].map(|register| context.load(g.abi().saved(register)));
    let place = [
        (field!(Scratch, ticks.place[0]), task),
        (field!(Scratch, ticks.place[1]), pc),
        (field!(Scratch, ticks.place[2]), sp),
    ];
    b.block(|walk| {
        walk.break_if(now.ge(scratch.load(until)).likely());
        place.into_iter().for_each(|(last, value)| walk.break_if(scratch.load(last).ne(value)));
        set_periods(g, scratch, b.int(clock.periods_per_tick));
        repeat.jump();
    });
    scratch.store(until, 0);
    place.into_iter().for_each(|(last, value)| scratch.store(last, value));
}

/// Sets the `time`, `samples` and `weight` of a stack that is about to be counted. Does nothing unless
/// the trigger is a clock, and returns whether it is.
pub fn weigh_stack(g: &Generator<'_>, scratch: Ptr<'_>) -> bool {
    let Some(clock) = clock(g) else { return false };
    let (b, until) = (scratch.builder(), field!(Scratch, ticks.repeats_until));
    let now = b.call(Helper::KtimeGetNs, ());
    scratch.store(field!(Scratch, sample.time), now);
    b.if_else(
        scratch.load(until).eq(0).likely(),
        || {
            let taken = weigh_walk(g, clock, scratch, now);
            // The snapshot of a cross-check overwrites the frames.
            if !g.config.cross_check {
                scratch.store(until, now + (taken >> 1));
            }
        },
        || add_unless_idle(scratch, field!(Scratch, tally.skipped), b.int(1)),
    );
    true
}

/// Sets the `samples` and `weight` of a snapshot, if the trigger is a clock.
pub fn weigh_snapshot(g: &Generator<'_>, scratch: Ptr<'_>) {
    if let Some(clock) = clock(g) {
        weigh_walk(g, clock, scratch, scratch.builder().call(Helper::KtimeGetNs, ()));
    }
}

/// Sets the periods of a sample whose walk has ended at `now`. Returns how long it took.
fn weigh_walk<'f>(g: &Generator<'_>, clock: Clock, scratch: Ptr<'f>, now: Int<'f>) -> Int<'f> {
    let b = scratch.builder();
    let taken = now - scratch.load(field!(Scratch, ticks.start));
    let taken = b.select(taken.gt(LONGEST_WALK_NS).unlikely(), LONGEST_WALK_NS, taken);
    // A timer that expires twice during one walk fires only once, so add the ticks that were missed.
    let (ticks, round) = (b.var(1), clock.timer_period_ns());
    b.if_(taken.gt(round).unlikely(), || ticks.set((taken - round) / clock.tick_ns() + 1));
    set_periods(g, scratch, ticks * clock.periods_per_tick);
    taken
}

fn set_periods<'f>(g: &Generator<'_>, scratch: Ptr<'f>, periods: Int<'f>) {
    scratch.store(field!(Scratch, sample.samples), periods);
    if let Some(SampleWeight::Constant(weight)) = g.config.weight {
        scratch.store(field!(Scratch, sample.weight), periods * weight);
    }
}

/// Adds a finished sample's periods to its slot's counters. All but one of them had no walk.
pub fn tally(scratch: Ptr<'_>) {
    let periods = scratch.load(field!(Scratch, sample.samples));
    add_unless_idle(scratch, field!(Scratch, tally.periods), periods);
    add_unless_idle(scratch, field!(Scratch, tally.skipped), periods - 1);
}

fn add_unless_idle<'f>(scratch: Ptr<'f>, sum: Field, more: Int<'f>) {
    let is_task = scratch.load(field!(Scratch, sample.pid)).ne(0);
    scratch.builder().if_(is_task, || scratch.store(sum, scratch.load(sum) + more));
}

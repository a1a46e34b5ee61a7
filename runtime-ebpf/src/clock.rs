//! How many periods of CPU time a tick of the clock stands for.
//!
//! The kernel drops the ticks that fall due while a sample is being taken. The sampled thread is
//! charged for that time, so its stack gets those periods. Otherwise a deep stack, whose walk is
//! slow, would get fewer samples than a shallow one that takes as long.
//!
//! At a high rate the kernel also drops the ticks that fall due while one is late. Those go to the
//! late one, if its thread has had the CPU since the tick before.

use ehbpf_compiler::ir::{FuncId, Helper, Ptr, Width, field};

use crate::generator::{Cpu, Generator};
use crate::kernel::{current_task, member};
use crate::scratch::Scratch;
use crate::{Clock, Trigger, Weight};

/// No walk is slower. Any more time has gone to a hypervisor.
const LONGEST_WALK_NS: u64 = 20_000_000;
/// No tick is later, unless a hypervisor has taken the CPU away.
const LONGEST_DELAY_NS: u64 = 2_000_000;

#[repr(C)]
pub struct Ticks {
    /// When the sample began.
    start: u64,
    /// The ticks that were dropped because this one was late.
    missed: u64,
    /// When the next tick is due, if those before it are all counted.
    next: u64,
    /// The thread of the last sample, and how often it had left a CPU.
    task: u64,
    switches: u64,
}

fn clock(g: &Generator<'_>) -> Option<Clock> {
    g.config.clock.filter(|_| g.trigger == Some(Trigger::Clock))
}

/// To be run as soon as a sample has its slot.
pub fn begin(g: &Generator<'_>, scratch: Ptr<'_>) {
    scratch.store(field!(Scratch, sample.samples), 1);
    let Some(tick) = clock(g).map(Clock::tick_ns) else { return };
    let b = scratch.builder();
    let now = b.call(Helper::KtimeGetNs, ());
    scratch.store(field!(Scratch, ticks.start), now);
    if 2 * tick > LONGEST_DELAY_NS {
        return;
    }
    let [voluntary, forced] = [member!(task_voluntary_switches), member!(task_forced_switches)]
        .map(|count| g.task_field(b, count, Width::U64));
    let (task, switches) = (current_task(b), voluntary + forced);
    let delay = now - scratch.load(field!(Scratch, ticks.next));
    let has_stayed = (scratch.load(field!(Scratch, ticks.task)).eq(task))
        .and(scratch.load(field!(Scratch, ticks.switches)).eq(switches));
    scratch.store(field!(Scratch, ticks.missed), 0);
    b.if_else(
        has_stayed.and(delay.slt(LONGEST_DELAY_NS)),
        || b.if_(delay.sgt(0), || scratch.store(field!(Scratch, ticks.missed), delay / tick)),
        || {
            scratch.store(field!(Scratch, ticks.next), now);
            scratch.store(field!(Scratch, ticks.task), task);
            scratch.store(field!(Scratch, ticks.switches), switches);
        },
    );
}

/// `(slot)`: sets the sample's `samples` and `weight` by the time that it has taken so far. `None`
/// unless the trigger is a clock.
pub fn define_weigh(g: &Generator<'_>) -> Option<FuncId> {
    let clock = clock(g)?;
    Some(g.on_cpu("weigh", 0, |b, Cpu { scratch, .. }| {
        let tick = clock.tick_ns();
        let taken = b.call(Helper::KtimeGetNs, ()) - scratch.load(field!(Scratch, ticks.start));
        let ticks = b.var(scratch.load(field!(Scratch, ticks.missed)) + 1);
        b.if_(taken.ge(tick).unlikely(), || {
            ticks.set(ticks + b.select(taken.lt(LONGEST_WALK_NS), taken, LONGEST_WALK_NS) / tick);
        });
        let periods = ticks * clock.periods_per_tick;
        scratch.store(field!(Scratch, sample.samples), periods);
        if let Some(Weight::Constant(weight)) = g.config.weight {
            scratch.store(field!(Scratch, sample.weight), periods * weight);
        }
        b.ret(0);
    }))
}

/// Adds a finished sample's periods to its slot's tally.
pub fn tally(g: &Generator<'_>, scratch: Ptr<'_>) {
    let Some(clock) = clock(g) else { return };
    let (periods, next) =
        (scratch.load(field!(Scratch, sample.samples)), field!(Scratch, ticks.next));
    scratch.store(next, scratch.load(next) + periods * clock.period_ns);
    scratch.builder().if_(scratch.load(field!(Scratch, sample.pid)).ne(0), || {
        for (sum, more) in [
            (field!(Scratch, tally.periods), periods),
            (field!(Scratch, tally.skipped), periods - 1),
        ] {
            scratch.store(sum, scratch.load(sum) + more);
        }
    });
}

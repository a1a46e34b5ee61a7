//! How many periods of CPU time a tick of the clock stands for.
//!
//! The kernel drops the ticks that fall due while a sample is being taken. The sampled thread is
//! charged for that time, so its stack gets those periods. Otherwise a deep stack, whose walk is
//! slow, would get fewer samples than a shallow one that takes as long.

use ehbpf_compiler::ir::{FuncId, Helper, Ptr, field};

use crate::generator::{Cpu, Generator};
use crate::scratch::Scratch;
use crate::{Clock, Trigger, Weight};

/// At most about this much of a tick's interrupt comes before and after the part that is timed.
const UNTIMED_NS: u64 = 20_000;
/// No walk is slower. Any more time has gone to a hypervisor.
const LONGEST_WALK_NS: u64 = 20_000_000;

#[repr(C)]
pub struct Ticks {
    /// When the last sample began.
    start: u64,
    /// How many ticks it stood for, if it ended so near to the next that this may be dropped too.
    doubtful: u64,
    /// 1 if the sample before it turned out to have dropped one more.
    inherited: u64,
}

fn clock(g: &Generator<'_>) -> Option<Clock> {
    g.config.clock.filter(|_| g.trigger == Some(Trigger::Clock))
}

/// To be run as soon as a sample has its slot.
pub fn begin(g: &Generator<'_>, scratch: Ptr<'_>) {
    scratch.store(field!(Scratch, sample.samples), 1);
    let Some(tick) = clock(g).map(Clock::tick_ns) else { return };
    let b = scratch.builder();
    let (now, doubtful) =
        (b.call(Helper::KtimeGetNs, ()), scratch.load(field!(Scratch, ticks.doubtful)));
    scratch.store(field!(Scratch, ticks.inherited), 0);
    b.if_(doubtful.ne(0).unlikely(), || {
        let gap = (now - scratch.load(field!(Scratch, ticks.start)) + tick / 2) / tick;
        b.if_(gap.eq(doubtful + 1), || scratch.store(field!(Scratch, ticks.inherited), 1));
        scratch.store(field!(Scratch, ticks.doubtful), 0);
    });
    scratch.store(field!(Scratch, ticks.start), now);
}

/// `(slot)`: sets the sample's `samples` and `weight` by the time that it has taken so far. `None`
/// unless the trigger is a clock.
pub fn define_weigh(g: &Generator<'_>) -> Option<FuncId> {
    let clock = clock(g)?;
    Some(g.on_cpu("weigh", 0, |b, Cpu { scratch, .. }| {
        let tick = clock.tick_ns();
        let taken = b.call(Helper::KtimeGetNs, ()) - scratch.load(field!(Scratch, ticks.start));
        let ticks = b.var(1);
        b.if_((taken + UNTIMED_NS).ge(tick).unlikely(), || {
            ticks.set(b.select(taken.lt(LONGEST_WALK_NS), taken, LONGEST_WALK_NS) / tick + 1);
            let is_near = (taken + UNTIMED_NS).ge(ticks * tick);
            scratch.store(field!(Scratch, ticks.doubtful), b.select(is_near, ticks, 0));
        });
        let inherited = scratch.load(field!(Scratch, ticks.inherited));
        let periods = (ticks + inherited) * clock.periods_per_tick;
        scratch.store(field!(Scratch, sample.samples), periods);
        if let Some(Weight::Constant(weight)) = g.config.weight {
            scratch.store(field!(Scratch, sample.weight), periods * weight);
        }
        b.ret(0);
    }))
}

/// Adds a finished sample's periods to its slot's tally.
pub fn tally(scratch: Ptr<'_>) {
    let periods = scratch.load(field!(Scratch, sample.samples));
    scratch.builder().if_(scratch.load(field!(Scratch, sample.pid)).ne(0), || {
        for (sum, more) in [
            (field!(Scratch, tally.periods), periods),
            (field!(Scratch, tally.skipped), periods - 1),
        ] {
            scratch.store(sum, scratch.load(sum) + more);
        }
    });
}

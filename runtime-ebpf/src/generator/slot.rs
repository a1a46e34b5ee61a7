//! Claims and releases slots of scratch space. Each CPU has its own slot. If that is held by a
//! program that was interrupted or preempted, a spare slot is claimed instead.

use ehbpf_ir::{Builder, Cond, Field, FuncId, Helper, Int, Ptr, field};

use crate::Config;
use crate::generator::scratch::{LINE, Scratch};
use crate::generator::{Generator, ScratchSlot};

/// A thread that is preempted in a probe's program holds its slot until it runs again, so many
/// slots can be in use at once.
const SPARE_SLOTS: u32 = 48;
/// The result of a claim when every slot is taken. It can't be a slot's offset, since those are
/// multiples of the page size.
pub const NO_SLOT: u32 = 1;

impl Config {
    pub fn slots(&self) -> u32 {
        self.cpus + if self.may_nest() { SPARE_SLOTS } else { 0 }
    }
}

#[derive(Clone, Copy)]
pub struct Slots {
    claim_spare: Option<FuncId>,
}

impl Slots {
    pub fn define(g: &Generator<'_>) -> Self {
        let claim_spare = g.config.may_nest().then(|| {
            g.function("claim_spare", 0, |b| {
                b.for_range(g.config.cpus, g.config.slots(), |number, _| {
                    let spare = g.slot_or_return(number * g.config.scratch_bytes());
                    b.ret_if(try_claim(spare.scratch), spare.slot);
                });
                b.ret(NO_SLOT);
            })
        });
        Self { claim_spare }
    }

    /// Claims a slot until [`release`] is called. Returns its offset, or [`NO_SLOT`].
    pub fn claim<'f>(self, g: &Generator<'_>, b: &'f Builder<'f>) -> Int<'f> {
        let own = own(g, b);
        let Some(claim_spare) = self.claim_spare else {
            // A fetching atomic is a full barrier, so user space sees the claim before we load
            // anything.
            own.scratch.fetch_add(field!(Scratch, tally.activity), 1);
            return own.slot;
        };
        let slot = b.var(own.slot);
        b.if_((!try_claim(own.scratch)).unlikely(), || slot.set(b.call(claim_spare, ())));
        slot.get()
    }
}

/// Returns the current CPU's slot without claiming it. A BPF program can't migrate to another CPU
/// while it runs.
pub fn own<'f>(g: &Generator<'_>, b: &'f Builder<'f>) -> ScratchSlot<'f> {
    let number = b.call(Helper::GetSmpProcessorId, ()).low32();
    // Portable code may run on a machine with more CPUs than it has slots.
    let number = if g.config.is_portable { number % g.config.cpus } else { number };
    g.slot_or_return(number * g.config.scratch_bytes())
}

/// Loads the lines of the CPU's slot that every sample uses, so that their cache misses overlap.
pub fn prefetch<'f>(g: &Generator<'_>, b: &'f Builder<'f>) {
    let scratch = own(g, b).scratch;
    let hot = field!(Scratch, tally).offset..=field!(Scratch, frames).offset;
    for offset in hot.step_by(LINE).chain([field!(Scratch, bytes).offset]) {
        scratch.load8(offset);
    }
}

fn try_claim(scratch: Ptr<'_>) -> Cond {
    let activity = field!(Scratch, tally.activity);
    let idle = scratch.load(activity) & -2;
    scratch.compare_exchange(activity, idle, idle + 1).eq(idle)
}

pub fn release(g: &Generator<'_>, scratch: Ptr<'_>) {
    add_after_stores(g, scratch, field!(Scratch, tally.activity), scratch.builder().int(1));
}

/// Adds to a counter that only the slot's holder changes. Whoever sees the new value also sees all
/// that the holder has stored before.
pub fn add_after_stores<'f>(g: &Generator<'_>, scratch: Ptr<'f>, counter: Field, more: Int<'f>) {
    if g.abi().is_weakly_ordered {
        scratch.fetch_add(counter, more);
    } else {
        // An atomic would wait for every earlier store to reach the cache.
        scratch.store(counter, scratch.load(counter) + more);
    }
}

/// Gives up a sample whose tail call back to the walker has failed, and emits a return from the program.
/// That happens only once the walker has been removed, as at the end of a recording.
pub fn abandon(g: &Generator<'_>, scratch: Ptr<'_>) {
    scratch.atomic_add(field!(Scratch, tally.lost), 1);
    release(g, scratch);
    scratch.builder().ret(g.trigger.map_or(0, crate::Trigger::result));
}

//! Who has which scratch space. Each CPU has a slot, and a program that finds it taken, by one that
//! it has interrupted or preempted, takes a spare one.

use ehbpf_ir::{Builder, Cond, FuncId, Helper, Int, Ptr, field};

use crate::Config;
use crate::generator::scratch::Scratch;
use crate::generator::{Cpu, Generator};

/// Each thread that is preempted in a probe's program holds one until it runs again.
const SPARE_SLOTS: u32 = 48;
/// Every slot is taken. It is no multiple of a page, as a slot is.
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
                    let cpu = g.cpu(number * g.config.scratch_bytes());
                    b.ret_if(try_claim(cpu.scratch), cpu.slot);
                });
                b.ret(NO_SLOT);
            })
        });
        Self { claim_spare }
    }

    /// A slot that is the caller's until [`release`], or [`NO_SLOT`].
    pub fn claim<'f>(self, g: &Generator<'_>, b: &'f Builder<'f>) -> Int<'f> {
        let own = own(g, b);
        let Some(claim_spare) = self.claim_spare else {
            // It fetches, so that no load of ours comes before user space can see it.
            own.scratch.fetch_add(field!(Scratch, tally.activity), 1);
            return own.slot;
        };
        let slot = b.var(own.slot);
        b.if_((!try_claim(own.scratch)).unlikely(), || slot.set(b.call(claim_spare, ())));
        slot.get()
    }
}

/// This CPU's slot, whoever has it. No program moves to another CPU while it runs.
pub fn own<'f>(g: &Generator<'_>, b: &'f Builder<'f>) -> Cpu<'f> {
    let number = b.call(Helper::GetSmpProcessorId, ()).low32();
    // Code for any machine may meet more CPUs than it has slots.
    let number = if g.config.is_portable { number % g.config.cpus } else { number };
    g.cpu(number * g.config.scratch_bytes())
}

fn try_claim(scratch: Ptr<'_>) -> Cond {
    let activity = field!(Scratch, tally.activity);
    let idle = scratch.load(activity) & -2;
    scratch.compare_exchange(activity, idle, idle + 1).eq(idle)
}

pub fn release(scratch: Ptr<'_>) {
    // Only an atomic that fetches is ordered after our stores on every machine.
    scratch.fetch_add(field!(Scratch, tally.activity), 1);
}

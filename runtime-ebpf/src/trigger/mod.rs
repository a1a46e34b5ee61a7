//! What runs a program that takes a stack.

pub mod clock;
pub mod leaks;
pub mod off_cpu;
pub mod returns;
pub mod usdt;
pub mod weight;

use ehbpf_ir::ProgramType;

use crate::{Config, Map};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    /// The overflow of a perf event that counts, such as a tick of a CPU's clock.
    PerfEvent,
    /// A uprobe, a USDT probe or a kprobe.
    Probe,
    Tracepoint,
    /// `sched_switch`, which takes a thread off its CPU and puts another on.
    Switch,
    /// A uprobe on one of an allocator's functions.
    Allocator,
}

impl Trigger {
    pub fn program_type(self) -> ProgramType {
        match self {
            Self::PerfEvent => ProgramType::PerfEvent,
            Self::Probe | Self::Allocator => ProgramType::Kprobe,
            Self::Tracepoint => ProgramType::Tracepoint,
            Self::Switch => ProgramType::RawTracepoint,
        }
    }

    /// The program to attach. It only jumps to the walker, which can so be replaced: an inherited
    /// event keeps the program that it began with.
    pub fn entry(self) -> &'static str {
        self.programs()[0]
    }

    /// The program that takes the stack.
    pub fn walker(self) -> &'static str {
        self.programs()[1]
    }

    fn programs(self) -> [&'static str; 2] {
        match self {
            Self::PerfEvent => ["ehbpf_entry", "ehbpf_walk"],
            Self::Probe => ["ehbpf_on_probe", "ehbpf_probe"],
            Self::Tracepoint => ["ehbpf_on_point", "ehbpf_point"],
            Self::Switch => ["ehbpf_on_switch", "ehbpf_switch"],
            Self::Allocator => ["ehbpf_on_alloc", "ehbpf_alloc"],
        }
    }

    /// What its programs return. With 0, perf doesn't record the event too, but a tracepoint is
    /// shared with all who use it.
    pub(crate) fn result(self) -> u32 {
        u32::from(self == Self::Tracepoint)
    }

    /// Whether what a stack is worth is known only later, and then comes as a credit to its hash.
    pub fn pays_later(self) -> bool {
        matches!(self, Self::Switch | Self::Allocator)
    }
}

impl Config {
    /// The array that holds a trigger's walker. Each serves one type of program.
    pub fn programs_of(&self, trigger: Trigger) -> Map {
        if self.triggers.first() == Some(&trigger) { Map::Programs } else { Map::OtherPrograms }
    }

    /// The trigger whose walks go through chunks, if there are any.
    pub(crate) fn chunked_trigger(&self) -> Option<Trigger> {
        self.triggers.first().copied().filter(|_| self.sizes.chunks > 0)
    }

    /// The kernel runs no second perf event program on a CPU that is in one. Any other can be
    /// interrupted, and a uprobe's preempted.
    pub(crate) fn may_nest(&self) -> bool {
        self.triggers != [Trigger::PerfEvent]
    }

    /// Whether it counts the hits of probes that the user named.
    pub fn has_probes(&self) -> bool {
        self.triggers.iter().any(|trigger| matches!(trigger, Trigger::Probe | Trigger::Tracepoint))
    }

    pub fn pays_later(&self) -> bool {
        self.triggers.iter().any(|trigger| trigger.pays_later())
    }

    /// Whether a count adds up weights beside its samples.
    pub fn is_weighted(&self) -> bool {
        self.weight.is_some() || self.pays_later()
    }
}

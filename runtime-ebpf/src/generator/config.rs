//! What the programs are generated for. All of it becomes constants in their code.

use ehbpf_compiler::Arch;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{KernelLayout, Trigger};

#[derive(Clone, Debug)]
pub struct Config {
    pub arch: Arch,
    /// At most two, of different program types. With none, the maps are for an embedder.
    pub triggers: Vec<Trigger>,
    pub weight: Option<Weight>,
    /// Only with [`Trigger::PerfEvent`].
    pub clock: Option<Clock>,
    /// Add up the CPU time of the target's threads, to hold the samples against.
    pub measures_cpu_time: bool,
    /// User space starts the target, and wants to know whether a Ctrl-C has reached it.
    pub has_command: bool,
    pub kernel: KernelLayout,
    pub page_bytes: u32,
    /// The bits of a return address that hold its signature.
    pub pointer_auth_mask: u64,
    /// Take `kernel`, `page_bytes`, `pointer_auth_mask` and `namespace` from the directory at run
    /// time, so that the code runs on any machine of its architecture.
    pub is_portable: bool,
    /// User space's own pid.
    pub own_pid: u32,
    /// `None` in the first PID namespace.
    pub namespace: Option<Namespace>,
    pub filter: Filter,
    pub cpus: u32,
    pub max_depth: u32,
    pub sizes: Sizes,
    /// Count each thread's stacks apart.
    pub by_thread: bool,
    /// Count each cgroup's stacks apart.
    pub by_cgroup: bool,
    /// Count stacks apart by their process's command line, as it is at the sample.
    pub by_command_line: bool,
    /// Send the time of every sample, in place of counting it.
    pub timeline: bool,
    /// Send a snapshot after every stack, so that user space can hold its own walk against it.
    pub cross_check: bool,
    /// Match returns to their calls, for a uretprobe.
    pub follows_calls: bool,
}

/// The clock that each CPU has. Its times are averages.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    /// The CPU time that one sample stands for.
    pub period_ns: u64,
    /// More than 1 where the kernel would throttle a clock that ticks every period.
    pub periods_per_tick: u32,
    /// How many timers take turns to tick.
    pub timers: u32,
}

impl Clock {
    pub fn tick_ns(self) -> u64 {
        self.period_ns * u64::from(self.periods_per_tick)
    }

    /// About how long each timer takes from one tick to its next.
    pub fn timer_period_ns(self) -> u64 {
        self.tick_ns() * u64::from(self.timers)
    }
}

/// What a sample adds to its stack's count, in place of 1.
#[derive(Clone, Copy, Debug)]
pub enum Weight {
    /// For each period of the clock.
    Constant(u32),
    /// The first argument of the probe's spec.
    Argument,
}

/// The PID namespace whose pids user space knows.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Namespace {
    pub level: u64,
    /// The address of the namespace's `struct pid_namespace`.
    pub address: u64,
}

/// Which of the tasks that the trigger fires in are sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    None,
    /// The tasks of the processes that user space has put in [`Map::Members`](crate::Map::Members), and
    /// of their descendants.
    Followed,
    /// The tasks that run the file whose `struct inode` is at this address.
    Executable(u64),
    /// The tasks in or below the cgroup in [`Map::Cgroup`](crate::Map::Cgroup).
    Cgroup,
}

/// Each is a power of two, so that a mask keeps an offset in bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    pub processes: u32,
    pub directory_bytes: u32,
    pub tables_bytes: u32,
    /// In each half.
    pub count_slots: u32,
    pub ring_bytes: u32,
    /// How many blocks of memory can be known to be allocated.
    pub blocks: u32,
    /// How many chunks can be loaded at once. With 0, the walker never looks for one.
    pub chunks: u32,
    /// How many argument specs there is room for. The first is never used.
    pub specs: u32,
}

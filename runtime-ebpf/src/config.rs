//! What the programs are generated for. All of it becomes constants in their code.

use ehbpf_compiler::ir::ProgramType;

use crate::KernelLayout;

#[derive(Clone, Debug)]
pub struct Config {
    pub program_type: ProgramType,
    pub kernel: KernelLayout,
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
    /// Send the time of every sample, in place of counting it.
    pub timeline: bool,
    /// Send a snapshot after every stack, so that user space can hold its own walk against it.
    pub cross_check: bool,
}

/// The PID namespace whose pids user space knows.
#[derive(Clone, Copy, Debug)]
pub struct Namespace {
    pub level: u32,
    /// Of its `struct pid_namespace`.
    pub address: u64,
}

/// Which of the tasks that the trigger fires in are sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    None,
    /// Those that run the file whose `struct inode` is at this address.
    Executable(u64),
    /// Those in or below the one in [`Map::Cgroup`](crate::Map::Cgroup).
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
    /// How many chunks can be loaded at once. With 0, the walker never looks for one.
    pub chunks: u32,
    /// How many argument specs there is room for. The first is never used.
    pub specs: u32,
}

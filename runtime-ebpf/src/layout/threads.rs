//! What the task iterators tell of a thread that need not be running.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{KERNEL_FRAMES, PAGE, PendingReturn, Registers};

/// The kernel takes over no more of a thread's returns.
pub const MAX_PENDING_RETURNS: usize = 64;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Thread {
    /// The address of its task, which is its key in `blocked`.
    pub task: u64,
    /// How often it has left a CPU. If this is the same later and it isn't on one, it hasn't run.
    pub switches: u64,
    /// The id of its cgroup, if samples are told apart by it.
    pub cgroup: u64,
    pub pid: u32,
    pub tid: u32,
    /// The kernel's `TASK_*` and `EXIT_*` bits. With none, it is running or waits for a CPU.
    pub state: u32,
    pub is_on_cpu: u32,
    pub comm: [u8; 16],
}

/// The value of the one-entry array through which a thread is read.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Reading {
    /// Set by user space: the page to copy, or 0 for the saved state and the page at its sp.
    pub address: u64,
    /// As it is once all else has been read. Its `task` stays 0 if the thread is gone.
    pub thread: Thread,
    /// 1 if the thread ran while it was being read.
    pub has_moved: u64,
    /// 1 if `page` holds the page at `address`.
    pub has_page: u64,
    pub page: [u8; PAGE],
    pub saved: SavedState,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SavedState {
    /// One of the constants.
    pub user_mode: u64,
    pub registers: Registers,
    pub kernel_frames: u64,
    /// Return addresses, innermost first.
    pub kernel: [u64; KERNEL_FRAMES],
    /// What uretprobes have put in the place of the `pending` return addresses.
    pub trampoline: u64,
    pub pending_returns: u64,
    pub pending: [PendingReturn; MAX_PENDING_RETURNS],
}

impl SavedState {
    /// The thread has no user stack.
    pub const NONE: u64 = 0;
    pub const NATIVE: u64 = 1;
    /// The thread is of another architecture, such as a 32-bit one.
    pub const FOREIGN: u64 = 2;
}

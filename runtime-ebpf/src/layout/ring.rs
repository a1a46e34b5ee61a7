//! The records that BPF sends through the ring.

use ehbpf_compiler::layout::CELLS;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The most kernel frames in a sample.
pub const KERNEL_FRAMES: usize = 127;

/// The first word of each record in the ring.
pub mod kind {
    /// A [`Sample`](super::Sample) and its frames: user, then kernel, each innermost first.
    pub const STACK: u32 = 1;
    /// A [`Sample`](super::Sample) alone, of a stack that has been sent. Only for timelines.
    pub const REPEAT: u32 = 2;
    /// A [`Piece`](super::Piece) and its bytes.
    pub const PIECE: u32 = 3;
    /// A [`Sample`](super::Sample), its [`Registers`](super::Registers) and its kernel frames. Its
    /// pieces came before it.
    pub const SNAPSHOT: u32 = 4;
    /// A [`Notice`](super::Notice) that `mremap` may have moved code.
    pub const REMAP: u32 = 5;
    /// A [`Notice`](super::Notice) that a CPU is going on or off line.
    pub const HOTPLUG: u32 = 6;
    /// A [`Piece`](super::Piece) at the uretprobes' trampoline, and [`PendingReturn`](super::PendingReturn)s.
    pub const RETURNS: u32 = 7;
    /// A [`Sample`](super::Sample) of which only the time, hash and weight count: the weight is due
    /// to a stack or snapshot that has been sent.
    pub const CREDIT: u32 = 8;
    /// A [`Notice`](super::Notice) that perf has a new record of one of the target's processes.
    pub const NEWS: u32 = 9;
    /// A [`Sample`](super::Sample) alone, of a new thread that has yet to run.
    pub const BIRTH: u32 = 10;
    /// A [`Piece`](super::Piece) and the memory that holds a process's arguments. Its `address` is
    /// their length, and its `time` the [`command_line`](super::Sample::command_line) that stands for them.
    pub const COMMAND_LINE: u32 = 11;
}

/// A frame is the address to look up: a pc, or a return address less one.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Sample {
    pub kind: u32,
    pub pid: u32,
    pub tid: u32,
    pub user_frames: u32,
    /// The scratch space that it was taken in.
    pub slot: u32,
    pub kernel_frames: u16,
    /// Zero for a whole stack, else the number of an `Incomplete`.
    pub status: u8,
    /// As in [`Cookie`](super::Cookie).
    pub probe: u8,
    /// How many samples it counts as: more than 1 for a tick that stands for several periods.
    pub samples: u32,
    /// A hash of the process's command line, if samples are told apart by it and it could be read.
    pub command_line: u32,
    pub weight: u64,
    /// The cgroup's id, if samples are told apart by it.
    pub cgroup: u64,
    pub time: u64,
    pub generation: u64,
    pub hash: u64,
    pub comm: [u8; 16],
}

/// A thread's registers in user mode, each at the number of its cell.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Registers {
    pub cells: [u64; CELLS],
}

/// Bytes of a stack, from within one page.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Piece {
    pub kind: u32,
    pub slot: u32,
    /// With `slot`, says which snapshot it belongs to.
    pub time: u64,
    pub address: u64,
}

/// Something that perf sends no record of.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Notice {
    pub kind: u32,
    /// The process or the CPU.
    pub subject: u32,
    pub time: u64,
    pub start: u64,
    pub length: u64,
}

/// A return address that a uretprobe has replaced.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct PendingReturn {
    /// The stack pointer at the probed function's first instruction.
    pub entry_sp: u64,
    pub address: u64,
}

//! Everything that BPF and user space both read. This file has what the maps hold.

mod leaks;
mod probes;
mod ring;
mod threads;

use std::mem::size_of;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use leaks::*;
pub use probes::*;
pub use ring::*;
pub use threads::*;

use crate::{Config, KernelLayout, Namespace};

/// The most executable mappings in a process that is unwound in the kernel.
pub const MAX_MAPPINGS: usize = 1 << 16;
/// The unit in which stacks are read. No page is smaller.
pub const PAGE: usize = 4096;
/// How many neighbouring [`Count`]s a stack may use. The table has this many spare at its end.
pub const NEARBY_COUNTS: usize = 8;

/// No pid is as high as this.
pub const PID_LIMIT: u32 = 1 << 22;
/// The size of [`Control::timed_jits`].
pub const TIMED_JIT_BITS: usize = 4096;

/// What BPF knows of a process. It is the value in `spaces`, by pid.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Space {
    /// Names one set of executable mappings, and is never used for another. A forked child shares
    /// its parent's until either changes.
    pub generation: u64,
    /// Code has been added that replaced nothing, so the published layout is right but not full.
    pub behind: u64,
}

impl Space {
    /// Set in the generation of one sample, whose process found no room in `spaces`. No change to
    /// its mappings would be noticed, so such a generation is never published or used again.
    pub const UNFOLLOWED: u64 = 1 << 62;
}

/// Where a generation's sorted [`Mapping`]s are in the directory. It is the value in `layouts`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Layout {
    pub offset: u32,
    pub mappings: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    /// A runtime address less the ELF file's own.
    pub bias: u64,
    /// Where its [`Binary`] is in the directory, or [`Mapping::JIT`].
    pub binary: u64,
}

impl Mapping {
    pub const JIT: u64 = 0;
}

/// A binary's entry in the directory. It changes in place, so no layout is published twice.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Binary {
    /// Where its table is in `tables`, or one of the constants, which are never inside it.
    pub table: u64,
}

impl Binary {
    /// User space can unwind through it, or soon will.
    pub const PENDING: u64 = 1 << 32;
    pub const UNUSABLE: u64 = 2 << 32;
}

/// A page of a binary's code. It is the key in `routes`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RouteKey {
    /// As in [`Mapping::binary`].
    pub binary: u64,
    /// An ELF address, shifted by the chunks' `PAGE_SHIFT`.
    pub page: u64,
}

/// The chunk that covers a page.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Route {
    /// The chunk's place in `programs`.
    pub slot: u32,
    /// The number that it was linked with, which no other chunk ever has.
    pub ticket: u32,
}

/// The start of the directory.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Control {
    /// The last generation that was given out.
    pub generations: u64,
    /// How many [`Notice`]s found no room in the ring.
    pub lost_notices: u64,
    /// Goes up after each change to `spaces` and each removal from `layouts`. While it stands
    /// still, a CPU can use what it found in them last time.
    pub changes: u64,
    /// The byte offset of the half of `counts` that is in use.
    pub active_counts: u64,
    /// Starts each stack's hash, so that no target can know which stacks collide.
    pub seed: u64,
    /// Every trigger but the clock runs only while this is set, so that all start and stop at once.
    pub is_armed: u64,
    /// The clock takes samples only while this is set.
    pub is_sampling: u64,
    /// The pid of a command that is still a copy of user space, [`Self::AWAITS_FORK`], or 0.
    pub launching: u64,
    /// The command's pid, or 0.
    pub command: u64,
    /// When the command was last sent SIGINT, in nanoseconds of the monotonic clock, or 0.
    pub interrupted: u64,
    /// When the recording began, in nanoseconds of the monotonic clock, or [`Self::NOT_STARTED`].
    pub started: u64,
    /// The nanoseconds of CPU time that the target has used since then.
    pub cpu_time: u64,
    /// How many blocked threads, calls and blocks found no room in their map.
    pub untracked: u64,
    /// This field and the next three are for portable code. A namespace's address of 0 means the first
    /// one.
    pub kernel: KernelLayout,
    pub namespace: Namespace,
    pub page_bytes: u64,
    pub pointer_auth_mask: u64,
    /// By probe: hits that had no scratch space, or whose new stack the ring didn't take.
    pub unplaced: [Sum; MAX_PROBES],
    pub probes: ProbeCounts,
    /// A bit by pid, modulo its size: the process's JIT says when it moves code. A process that only
    /// shares the bit has its stacks sent more often than it needs to.
    pub timed_jits: [u64; TIMED_JIT_BITS / 64],
}

impl Control {
    /// User space's next child is the command.
    pub const AWAITS_FORK: u64 = u64::MAX;
    pub const NOT_STARTED: u64 = i64::MAX as u64;
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Sum {
    pub samples: u64,
    /// Unused unless the recording [is weighted](Config::is_weighted).
    pub weight: u64,
}

/// A mapped file, and a sign that it hasn't been written to since. It is the key in `files`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct FileKey {
    /// The address of its `struct inode`.
    pub inode: u64,
    /// The low half of its size, and the nanoseconds of its last change.
    pub size: u32,
    pub modified: u32,
}

/// Where a file's code is in it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct FileCode {
    /// As in [`Mapping::binary`].
    pub binary: u64,
    pub start: u64,
    pub end: u64,
    /// An ELF address there, less its offset in the file.
    pub shift: u64,
}

/// A thread that is off CPU. It is the value in `blocked`, by the address of its task.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Blocked {
    /// The [`Sample::hash`] of its stack.
    pub hash: u64,
    /// In microseconds of the monotonic clock. Only the time from [`Control::started`] on counts.
    pub since: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct BlockKey {
    pub address: u64,
    pub process: u64,
}

/// Memory that is allocated. It is the value in `blocks`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Block {
    /// The [`Sample::hash`] of the stack that asked for it.
    pub hash: u64,
    pub size: u64,
    /// Unless this is 0, the block lives only while `heaps` has this number.
    pub heap: u64,
}

/// A slot of the open hash table of stacks that user space has been sent.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Count {
    /// Zero in a free slot.
    pub hash: u64,
    /// Since the sample that was sent. A recording with no weights leaves out the last word.
    pub sum: Sum,
}

/// The start of each slot of scratch space.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Tally {
    /// Odd while a sample is being taken. Once it has changed or been even, this slot no longer
    /// reads what user space had withdrawn before.
    pub activity: u64,
    /// Samples that could be neither counted nor sent.
    pub lost: u64,
    /// Frames that generated code resolved.
    pub frames_by_code: u64,
    /// Periods of the clock that samples stand for, but for those of an idle CPU.
    pub periods: u64,
    /// How many of those periods had no walk of their own.
    pub skipped: u64,
}

impl Config {
    /// From one [`Count`] to the next. None lies across two cache lines.
    pub fn count_bytes(&self) -> usize {
        size_of::<Count>().next_power_of_two() / if self.is_weighted() { 1 } else { 2 }
    }

    /// The bytes of one half of `counts`.
    pub fn counts_half_bytes(&self) -> usize {
        (self.sizes.count_slots as usize + NEARBY_COUNTS) * self.count_bytes()
    }
}

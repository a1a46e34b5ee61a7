//! What `--leaks` shares with user space: what each probe is on, and the holding of threads.

use ehbpf_ir::Int;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// How many threads' answers are told apart.
pub const ANSWERS: usize = 1024;
/// A thread is held this long for an answer, or until [`LeakControl::deadline`] if that is later.
pub const HOLD_TIMEOUT_NS: u64 = 2_000_000_000;
/// How far ahead user space puts the deadline when it has slow work to do for a thread.
pub const LONGEST_HOLD_NS: u64 = 10_000_000_000;

/// A probed instruction. It is the key in `sites`, whose value is a [`Signature`]'s bits.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SiteKey {
    /// The attach cookie.
    pub event: u64,
    /// In the instruction's file.
    pub offset: u64,
}

/// What a probe of `--leaks` is on. All but a return are at a function's first instruction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes, TryFromBytes)]
#[repr(u8)]
pub enum Action {
    /// A return instruction of a function that allocates, or of one that it jumps to. With a
    /// `place`, it is a jump to a function that returns that argument, as `memset` does.
    #[default]
    Return,
    Allocate,
    Free,
    /// `mi_heap_set_default`.
    SetDefaultHeap,
    /// `mi_heap_delete`, after which the heap's blocks live on.
    DeleteHeap,
    /// `mi_heap_destroy`, which frees them.
    DestroyHeap,
    /// `mallctl`, which may free all the blocks of an arena.
    ControlArena,
    /// The dynamic loader may have mapped a library, and has run none of its code.
    Load,
    /// A static program's first instruction.
    Start,
    /// `execve`.
    Exec,
    /// `execveat`.
    ExecAt,
    /// `fexecve`.
    ExecDescriptor,
    /// A function of Go's that starts a program. The path is its first argument.
    GoExec,
}

/// How a function that allocates gives its result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Outcome {
    /// The function returns the block, or null.
    #[default]
    Address,
    /// The function returns 0 and puts the block at `place`. With an `old` argument, that is the place
    /// too.
    Status,
    /// The function returns a string, which fills the block. One that is at `place` is the caller's
    /// own.
    Text,
    /// The function resizes `old` where it is, by up to `count` bytes more than `size`, and returns the
    /// size.
    Size,
}

/// A function's arguments are numbered from 1, and 0 means that it has no such one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Signature {
    pub action: Action,
    pub outcome: Outcome,
    pub size: u8,
    /// The argument that gives the number of elements, each of `size` bytes.
    pub count: u8,
    /// The block that is freed or resized.
    pub old: u8,
    pub place: u8,
    /// One of mimalloc's heaps, or jemalloc's flags, which may name an arena.
    pub heap: u8,
    /// Any of the constants.
    pub flags: u8,
}

impl Signature {
    /// An exception may end the call.
    pub const MAY_THROW: u8 = 1;
    /// The call may return by an instruction that has no probe.
    pub const MAY_RETURN_UNSEEN: u8 = 2;
    /// As `reallocf` does.
    pub const FREES_ON_FAILURE: u8 = 4;
    /// With no `heap` argument, the block is of the thread's default heap.
    pub const HAS_DEFAULT_HEAP: u8 = 8;
    /// The `heap` argument is jemalloc's flags.
    pub const HAS_ARENA: u8 = 16;

    /// A byte for each field, in their order.
    pub fn bits(self) -> u64 {
        let Self { action, outcome, size, count, old, place, heap, flags } = self;
        u64::from_le_bytes([action as u8, outcome as u8, size, count, old, place, heap, flags])
    }
}

/// A [`Signature`] as a program has it.
pub(crate) struct SignatureFields<'f> {
    pub action: Int<'f>,
    pub outcome: Int<'f>,
    pub size: Int<'f>,
    pub count: Int<'f>,
    pub old: Int<'f>,
    pub place: Int<'f>,
    pub heap: Int<'f>,
    pub flags: Int<'f>,
}

impl<'f> SignatureFields<'f> {
    pub fn of(bits: Int<'f>) -> Self {
        let [action, outcome, size, count, old, place, heap, flags] =
            std::array::from_fn(|byte| bits >> (8 * byte) & 0xff);
        Self { action, outcome, size, count, old, place, heap, flags }
    }
}

/// The value of `Map::LeakControl`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LeakControl {
    /// Calls that allocate whose return has not been seen.
    pub unseen_returns: u64,
    /// The last number that was given to a heap.
    pub heaps: u64,
    /// The last ticket that was given to a thread.
    pub tickets: u64,
    /// How many threads went on without their answer.
    pub unanswered: u64,
    /// Threads are held until then, on the monotonic clock, because user space is known to be at work.
    pub deadline: u64,
    /// No thread is held while this is set: by BPF when user space is late, until it answers again.
    pub is_stalled: u64,
    /// A thread goes on once the word that its ticket picks has reached that ticket.
    pub answers: [u64; ANSWERS],
}

/// A thread is waiting until the code that it is about to run has its probes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Hold {
    pub ticket: u64,
    /// [`LeakControl::unanswered`] when it began.
    pub unanswered: u64,
    pub time: u64,
    /// As in [`BlockKey`](super::BlockKey).
    pub process: u64,
    pub pid: u32,
    pub tid: u32,
    /// An [`Action`].
    pub action: u64,
    pub arguments: [u64; 2],
}

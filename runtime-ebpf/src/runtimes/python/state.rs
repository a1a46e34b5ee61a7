//! The layout of Python's map: a [`Shared`] part, and then a [`Reading`] for each scratch slot.

use ehbpf_cpython::{MAX_FRAME_BYTES, MAX_OBJECT_BYTES};
use ehbpf_ir::MapDef;

use crate::Config;
use crate::layout::{CodePiece, PAGE};

pub const CACHED_THREADS: usize = 4096;
pub const LASTING_ENTRIES: usize = 1024;
pub const PASSING_ENTRIES: usize = 64;
/// A larger part of a code object is read in several pieces.
pub const PIECE_BYTES: usize = 1024;
/// The offset in [`Reading::frames`] of a frame that is read on its own.
pub const LONE_FRAME: usize = PAGE + MAX_FRAME_BYTES as usize;

#[repr(C)]
pub struct Shared {
    /// The last number that a code object was given.
    pub numbers: u64,
    /// The address of each thread's state, by its id modulo the size. It is checked at each use.
    pub threads: [u64; CACHED_THREADS],
    /// The code whose contents user space has, by their hash, in sets of two. It continues past the end
    /// of the struct.
    pub sent: [Entry; 1],
}

#[repr(C)]
pub struct Entry {
    /// The key, with the value mixed in. So an entry that is half written matches nothing.
    pub check: u64,
    pub value: u64,
}

/// The values of [`Reading::step`].
pub mod step {
    pub const DONE: u32 = 0;
    /// Look for a native frame in the interpreter. A thread with none needs no search for its state.
    pub const NATIVES: u32 = 1;
    pub const THREADS: u32 = 2;
    pub const FRAMES: u32 = 3;
}

/// One sample's progress through the interpreter's structures.
#[repr(C)]
pub struct Reading {
    pub step: u64,
    pub thread_pointer: u64,
    /// How many native frames or thread states have been looked at.
    pub searched: u64,
    /// The next interpreter and the next thread state to look at.
    pub interpreter: u64,
    pub thread: u64,
    pub has_one_interpreter: u64,
    /// The last thread that was found in [`Shared::threads`], and its entry there.
    pub last_tid: u64,
    pub last_state: u64,

    /// The next frame of the chain.
    pub frame: u64,
    /// In 3.11: the record of that frame, the record after it, and that one's innermost frame. In
    /// 3.12, `record` is the innermost `_PyCFrame` until the first shim, and `outer_record` is the one to
    /// start again from if that proves not to be filled in.
    pub record: u64,
    pub outer_record: u64,
    pub outer_frame: u64,
    /// In 3.11, whether the record's frames may end after the last one.
    pub is_entry: u64,
    /// How many steps the chain has taken, and where it was when that was last a power of two.
    pub steps: u64,
    pub landmark: u64,
    /// How many more frames there is room for.
    pub room: u64,
    /// The last frame that was no shim, and its code and that code's [`Entry::value`].
    pub last_frame: u64,
    pub last_code: u64,
    pub last_value: u64,
    /// The addresses of the first and the last frame that [`Self::frames`] could hold.
    pub window_start: u64,
    pub window_last: u64,

    /// The start of each key of [`Self::lasting`] that is for code with a version, of each that holds while
    /// no code is freed, and of each of [`Self::passing`].
    pub version_key: u64,
    pub unfreed_key: u64,
    pub passing_key: u64,
    pub samples: u64,
    /// The last types that were found to be right for each `Part`, and for code.
    pub classes: [u64; 4],
    /// How many more bytes of code objects this sample may read.
    pub budget: u64,
    /// The hash so far of the part that is being read, and the data that is left of it.
    pub hash: u64,
    pub data: u64,
    pub left: u64,
    /// The `Ending` that reading a code object has led to.
    pub failure: u64,

    /// What has been found in this sample, by its address. No object of a live frame can be freed.
    pub passing: [Entry; PASSING_ENTRIES],
    /// A copy of a thread state or a code object.
    pub object: [u8; MAX_OBJECT_BYTES as usize],
    pub piece: CodePiece,
    pub bytes: [u8; PIECE_BYTES + 8],
    /// A copy of up to a page of frames, and then of one frame on its own.
    pub frames: [u8; LONE_FRAME + MAX_FRAME_BYTES as usize],
    /// What has been found lately, by keys that later samples may have too.
    pub lasting: [Entry; LASTING_ENTRIES],
}

/// Returns how many entries [`Shared::sent`] has, which is a power of two.
pub fn sent_entries(config: &Config) -> usize {
    config.sizes.count_slots.clamp(2, 1 << 15) as usize
}

pub fn readings_offset(config: &Config) -> usize {
    size_of::<Shared>() + sent_entries(config) * size_of::<Entry>()
}

/// Defines the map that all of Python's programs share.
pub fn map(config: &Config) -> MapDef {
    let bytes = readings_offset(config) + config.slots() as usize * size_of::<Reading>();
    MapDef::array("ehbpf_py_state", bytes as u32, 1)
}

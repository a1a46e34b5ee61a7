//! One slot of working memory. Only its [`Tally`] is for user space.

use std::mem::size_of;

use ehbpf_compiler::expression::MAX_STACK;
use ehbpf_compiler::layout::CELLS;

use crate::Config;
use crate::layout::{FileKey, KERNEL_FRAMES, Mapping, PAGE, Piece, Registers, Sample, Tally};
use crate::record::command_line::CommandLine;
use crate::trigger::clock::Ticks;
use crate::walk::cache::Cache;
use crate::walk::chunk::Relay;

/// Holds the rest of a page, and a frame's saved registers in the page before.
pub const WINDOW_BYTES: usize = 2 * PAGE;

/// The window starts on a line, here and in the target, so that whole lines are copied.
pub const LINE: usize = 64;
const _: () = assert!(std::mem::offset_of!(Scratch, bytes).is_multiple_of(LINE));

#[repr(C)]
pub struct Scratch {
    pub tally: Tally,
    pub process: Process,
    pub walk: Walk,
    pub code: Code,
    pub window: Window,
    /// The bytes of stacks sent since user space was last woken for them.
    pub unannounced: u64,
    /// At a uretprobe, where the function is about to return to. Else 0.
    pub return_address: u64,
    /// The bits of a return address that are no signature or tag. Only an embedder's walk reads it.
    pub address_bits: u64,
    pub ticks: Ticks,
    pub command_line: CommandLine,
    /// What `files` works on, and what it finds.
    pub file: FileKey,
    pub found: Mapping,
    pub replay: Replay,
    pub machine: Machine,
    pub scan: Scan,
    /// As they were at the sample.
    pub registers: Registers,
    pub relay: Relay,
    pub cache: Cache,
    padding: [u8; LINE - size_of::<Piece>()],
    /// The header of a piece, right before its bytes.
    pub piece: Piece,
    /// A copy of part of the stack. The last word is for a read that starts at the last byte.
    pub bytes: [u8; WINDOW_BYTES + 8],
    pub sample: Sample,
    /// As many as [`Config::scratch_bytes`] leaves room for.
    pub frames: [u64; 1],
}

/// What the maps said of the last process that was sampled here.
#[repr(C)]
pub struct Process {
    pub pid: u64,
    /// `Control::changes` at that time.
    pub changes: u64,
    pub generation: u64,
    /// The process's `Layout`, or 0 if that hasn't been found.
    pub layout: u64,
}

/// The next frame of the walk, and what has been found so far.
#[repr(C)]
pub struct Walk {
    /// The address to look up.
    pub address: u64,
    pub sp: u64,
    pub fp: u64,
    /// The link register of the first frame.
    pub link: u64,
    pub depth: u64,
    pub hash: u64,
    /// One of [`progress`].
    pub progress: u32,
    pub has_jit_frames: u32,
}

/// How far a walk is. Any other number is an `Incomplete`.
pub mod progress {
    pub const WHOLE: u32 = 0;
    /// A walk goes on in this state and the following ones. In any other it has ended.
    pub const WALKING: u32 = 0x100;
    pub const REPLAYING: u32 = 0x101;
    /// Between two steps of an extended rule.
    pub const EXTENDING: u32 = 0x102;
    /// Between two instructions of a step's bytecode.
    pub const INTERPRETING: u32 = 0x103;
}

/// The last mapping of a table that was looked up, in [`Process::generation`].
#[repr(C)]
pub struct Code {
    pub start: u64,
    pub length: u64,
    pub bias: u64,
    pub table: u64,
}

/// The addresses that [`Scratch::bytes`] holds.
#[repr(C)]
pub struct Window {
    pub start: u64,
    pub length: u64,
    /// Where the last whole walk ended. Most likely the next needs all up to there, and no more.
    pub top: u64,
    /// How many more reads go page by page, after one up to `top` met a hole.
    pub wariness: u64,
}

/// The walk with all registers, which is at or behind [`Walk`].
#[repr(C)]
pub struct Replay {
    pub depth: u64,
    /// The pc is not a return address.
    pub exact: u64,
    pub frame: Cells,
    pub caller: Cells,
    /// Offsets in the tables of the extended rule at hand, and of its next step.
    pub record: u64,
    pub step: u64,
    /// The result of the last read or step.
    pub value: u64,
}

#[repr(C)]
pub struct Cells {
    /// A bit for each cell.
    pub known: u64,
    pub values: [u64; CELLS.next_power_of_two()],
}

/// The interpreter of bytecode.
#[repr(C)]
pub struct Machine {
    /// Offsets in the tables.
    pub start: u64,
    pub next: u64,
    pub end: u64,
    pub height: u64,
    /// How many instructions have run.
    pub executed: u64,
    pub stack: [u64; MAX_STACK],
}

/// The part of a stack that a snapshot has yet to send.
#[repr(C)]
pub struct Scan {
    pub next: u64,
    pub end: u64,
    /// How many more bytes may be sent.
    pub allowance: u64,
}

impl Config {
    /// From one slot to the next.
    pub fn scratch_bytes(&self) -> u32 {
        let frames = self.user_words() as usize + KERNEL_FRAMES;
        (size_of::<Scratch>() + 8 * frames).next_multiple_of(PAGE) as u32
    }

    /// The most that comes before a sample's kernel frames: user frames, or a snapshot's registers.
    pub(crate) fn user_words(&self) -> u32 {
        self.max_depth.max(CELLS as u32)
    }
}

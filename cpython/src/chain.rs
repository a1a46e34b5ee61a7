//! A thread's Python frames as the interpreter links them, before they are paired with native ones.

use std::sync::Arc;

use crate::Code;

/// One element of a thread's chain, which runs from the innermost frame outward. A thread has one chain
/// for each interpreter that it is running.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Link<F = PythonFrame> {
    Frame {
        frame: F,
        /// Before 3.11, whether the frame looks as if it has no call of the evaluator. That is so for a
        /// generator through which an exception is being thrown.
        is_idle: bool,
    },
    /// The address of what the evaluator that runs the frames since the last record has on the C stack.
    Record(u64),
    End(Ending),
}

/// Why a chain has no more links.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Whole,
    /// The chain is half made, or corrupt.
    Broken,
    /// There are too many frames. The outer ones of the last record may have been left out.
    TooDeep,
    /// BPF found no room to send a name.
    NoRoom,
}

impl Ending {
    pub const ALL: [Self; 4] = [Self::Whole, Self::Broken, Self::TooDeep, Self::NoRoom];
    /// When a chain has too many frames, this many more are passed in search of their record.
    pub const MAX_SKIPPED_FRAMES: u32 = 1 << 14;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PythonFrame {
    pub code: Arc<Code>,
    /// The index of the frame's instruction, or -1 if it has yet to start.
    pub instruction: i32,
}

impl PythonFrame {
    /// No code has this many instructions.
    pub const MAX_INSTRUCTIONS: u32 = 1 << 30;
}

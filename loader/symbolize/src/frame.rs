//! The frames that a look-up returns.

use std::sync::Arc;

/// The most frames that one address may have: its function, and the calls inlined into it.
pub(crate) const MAX_INLINE_DEPTH: usize = 1024;

/// One function on the stack at an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Frame {
    /// The name as [`demangle`](crate::demangle()) gives it. It may hold any character.
    pub function: Arc<str>,
    /// The source file of `line`.
    pub file: Option<Arc<str>>,
    /// The line of the address in the innermost frame, and of the inlined call in the others.
    pub line: Option<u32>,
    /// Whether the function is inlined into the next frame. The last frame never is.
    pub inlined: bool,
}

/// The frames at an address, innermost first, and where the outermost function starts.
#[derive(Default)]
pub(crate) struct InlineStack {
    pub frames: Vec<Frame>,
    pub function_start: u64,
}

impl Frame {
    /// Returns a frame with a function name, but no file or line.
    #[doc(hidden)]
    pub fn named(function: Arc<str>) -> Self {
        Self { function, file: None, line: None, inlined: false }
    }
}

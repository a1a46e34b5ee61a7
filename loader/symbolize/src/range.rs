//! The ranges and return pads that bulk extraction returns, and the builder that makes ranges from
//! look-ups at ascending addresses.

use std::sync::Arc;

use crate::frame::{Frame, InlineStack};

/// The most ranges and lines that are held for one function. A larger function is returned in
/// pieces.
const MAX_PENDING: usize = 1 << 20;
/// This many bytes of a range's names count as one more range towards [`MAX_PENDING`].
const NAME_BYTES: usize = 256;

/// Consecutive addresses of one function, or of one inlined call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Range {
    /// The first address.
    pub address: u64,
    /// The size in bytes.
    pub length: u32,
    /// The function's name.
    pub function: Arc<str>,
    /// The file that `lines` are in.
    pub file: Option<Arc<str>>,
    /// 0 for a real function, 1 for one inlined into it, and so on.
    pub depth: u32,
    /// The file of the inlined call.
    pub call_file: Option<Arc<str>>,
    /// The line of the inlined call.
    pub call_line: Option<u32>,
    /// The lines of the addresses that no deeper range covers, sorted by offset.
    pub lines: Vec<Line>,
}

/// A row of a [`Range`]'s line table. It applies up to the offset of the next row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Line {
    /// The distance from the start of the range.
    pub offset: u32,
    /// The line, or 0 for none.
    pub line: u32,
}

/// A place that a call returns to.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReturnPad {
    /// The return address minus one, which lies in the call instruction.
    pub address: u64,
    /// The frames at that address, innermost first.
    pub frames: Vec<Frame>,
}

/// Builds the ranges of one function, in depth-first pre-order.
#[derive(Default)]
pub(crate) struct RangeBuilder {
    ranges: Vec<Range>,
    /// The ranges that cover the last address added, outermost first.
    open: Vec<OpenRange>,
    function_start: u64,
    end: u64,
    size: usize,
}

struct OpenRange {
    index: usize,
    has_own_code: bool,
}

impl RangeBuilder {
    /// Adds the addresses `start..end`, which all have the frames in `stack` and number at most
    /// `u32::MAX`. If they begin a new function, returns the ranges of the previous one.
    pub fn add(&mut self, start: u64, end: u64, stack: &InlineStack) -> Vec<Range> {
        let depth = self.continued_depth(start, end, stack);
        let finished = if depth == 0 { self.take() } else { Vec::new() };
        self.open.truncate(depth);
        let frames = &stack.frames;
        for (index, frame) in frames.iter().enumerate().rev().skip(depth) {
            let caller = frames.get(index + 1);
            self.open.push(OpenRange { index: self.ranges.len(), has_own_code: false });
            self.ranges.push(Range {
                address: start,
                length: 0,
                function: frame.function.clone(),
                file: frame.file.clone(),
                depth: (frames.len() - 1 - index) as u32,
                call_file: caller.and_then(|caller| caller.file.clone()),
                call_line: caller.and_then(|caller| caller.line),
                lines: Vec::new(),
            });
            let names = frame.function.len() + frame.file.as_deref().map_or(0, str::len);
            self.size += 1 + names / NAME_BYTES;
        }
        for open in &self.open {
            let range = &mut self.ranges[open.index];
            range.length = (end - range.address) as u32;
        }
        if let (Some(open), Some(frame)) = (self.open.last_mut(), frames.first()) {
            let range = &mut self.ranges[open.index];
            open.has_own_code = true;
            range.file.clone_from(&frame.file);
            let (offset, line) = ((start - range.address) as u32, frame.line.unwrap_or(0));
            if range.lines.last().map_or(0, |last| last.line) != line {
                range.lines.push(Line { offset, line });
                self.size += 1;
            }
        }
        (self.function_start, self.end) = (stack.function_start, end);
        finished
    }

    /// Returns how many of the open ranges, from the outermost, extend into `start..end`.
    fn continued_depth(&self, start: u64, end: u64, stack: &InlineStack) -> usize {
        let fits = |top: &Range| u32::try_from(end - top.address).is_ok();
        if (start, stack.function_start) != (self.end, self.function_start)
            || !self.ranges.first().is_some_and(fits)
            || self.size >= MAX_PENDING
        {
            return 0;
        }
        let frames = stack.frames.iter().enumerate().rev();
        let continues = |(open, (index, frame)): &(&OpenRange, (usize, &Frame))| {
            let (range, caller) = (&self.ranges[open.index], stack.frames.get(index + 1));
            // A line table has no files, so code from another file needs a range of its own.
            let same_file = *index > 0 || !open.has_own_code || range.file == frame.file;
            range.function == frame.function
                && same_file
                && caller.is_none_or(|c| range.call_line == c.line && range.call_file == c.file)
        };
        self.open.iter().zip(frames).take_while(continues).count()
    }

    /// Returns the ranges so far, and starts again.
    pub fn take(&mut self) -> Vec<Range> {
        std::mem::take(self).ranges
    }
}

//! The structures that C reads.

use std::ffi::{c_char, CString};

/// One function on the stack at an address.
#[repr(C)]
pub struct Frame {
    /// The demangled name. Never null.
    pub function: *const c_char,
    /// The source file, or null if it is unknown.
    pub file: *const c_char,
    /// The line, or 0 if it is unknown.
    pub line: u32,
    /// Whether the function is inlined into the next frame.
    pub inlined: bool,
}

/// A row of a range's line table. It applies up to the offset of the next row.
#[repr(C)]
pub struct Line {
    /// The distance from the start of the range.
    pub offset: u32,
    /// The line, or 0 if it is unknown.
    pub line: u32,
}

/// Consecutive addresses of one function, or of one inlined call.
#[repr(C)]
pub struct Range {
    pub address: u64,
    pub length: u32,
    /// 0 for a real function, 1 for one inlined into it, and so on.
    pub depth: u32,
    /// The demangled name. Never null.
    pub function: *const c_char,
    /// The file of `lines`, or null.
    pub file: *const c_char,
    /// The file of the inlined call, or null.
    pub call_file: *const c_char,
    /// The line of the inlined call, or 0.
    pub call_line: u32,
    /// The lines of the addresses that no deeper range covers, sorted by offset.
    pub lines: *const Line,
    pub line_count: usize,
}

/// Owns the strings and arrays that the structures given to C point to.
#[derive(Default)]
pub(crate) struct Arena {
    strings: Vec<CString>,
    frames: Vec<Frame>,
    lines: Vec<Line>,
}

impl Arena {
    fn string(&mut self, text: Option<&str>) -> *const c_char {
        text.map_or(std::ptr::null(), |text| {
            self.strings.push(c_string(text));
            self.strings[self.strings.len() - 1].as_ptr()
        })
    }

    /// Converts the frames, and frees what was converted before.
    pub fn frames(&mut self, frames: &[ehbpf_symbolize::Frame]) -> &[Frame] {
        self.strings.clear();
        let convert = |frame: &ehbpf_symbolize::Frame| Frame {
            function: self.string(Some(&frame.function)),
            file: self.string(frame.file.as_deref()),
            line: frame.line.unwrap_or(0),
            inlined: frame.inlined,
        };
        self.frames = frames.iter().map(convert).collect();
        &self.frames
    }

    /// Converts the range, and frees what was converted before.
    pub fn range(&mut self, range: &ehbpf_symbolize::Range) -> Range {
        self.strings.clear();
        let convert = |row: &ehbpf_symbolize::Line| Line { offset: row.offset, line: row.line };
        self.lines = range.lines.iter().map(convert).collect();
        Range {
            address: range.address,
            length: range.length,
            depth: range.depth,
            function: self.string(Some(&range.function)),
            file: self.string(range.file.as_deref()),
            call_file: self.string(range.call_file.as_deref()),
            call_line: range.call_line.unwrap_or(0),
            lines: self.lines.as_ptr(),
            line_count: self.lines.len(),
        }
    }
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

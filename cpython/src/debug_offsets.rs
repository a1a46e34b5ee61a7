//! Reads `_Py_DebugOffsets`, with which `_PyRuntime` begins from 3.13.
//!
//! The table is groups of 64-bit words, one group for each structure. The groups move with every minor
//! version.

use crate::layout::*;

const COOKIE: &[u8] = b"xdebugpy";
/// How much of `_PyRuntime` holds all that we read of the table.
pub const TABLE_BYTES: u64 = 768;
/// No field of `_PyRuntime` or of an interpreter is this far into it.
const MAX_STATE_BYTES: u32 = 1 << 24;

pub struct DebugOffsets<'a>(&'a [u8]);

impl<'a> DebugOffsets<'a> {
    /// Returns `None` if `runtime` doesn't begin with the table.
    pub fn new(runtime: &'a [u8]) -> Option<Self> {
        runtime.starts_with(COOKIE).then_some(Self(runtime))
    }

    /// Returns the version, in the form of `PY_VERSION_HEX`.
    pub fn version(&self) -> Option<u32> {
        self.word(8)
    }

    pub fn is_free_threaded(&self) -> bool {
        self.word(16) == Some(1)
    }

    fn word(&self, offset: usize) -> Option<u32> {
        u64::from_le_bytes(*self.0.get(offset..)?.first_chunk()?).try_into().ok()
    }

    /// Returns `None` if an offset is one that no real build has.
    pub fn layout(&self, minor: u8) -> Option<Layout> {
        let [thread, frame, code, object, class, bytes, text] = match minor {
            13 => [152, 224, 272, 352, 368, 512, 536],
            14 => [176, 248, 312, 400, 416, 592, 616],
            15 => [176, 312, 376, 464, 480, 688, 712],
            _ => return None,
        };
        // Returns a group's entry, if that is the offset of `size` aligned bytes below `limit`.
        let field = |group: usize, index: usize, size: u32, limit: u32| {
            self.word(group + 8 * index).filter(|&it| it.is_multiple_of(size) && it <= limit - size)
        };
        let in_state = |group, index| field(group, index, 8, MAX_STATE_BYTES);
        let pointer = |group, index| field(group, index, 8, MAX_OBJECT_BYTES);
        let in_frame = |index, size| field(frame, index, size, MAX_FRAME_BYTES);
        let in_header = |group, index, size| field(group, index, size, MAX_FRAME_BYTES - 16);

        let has_copies = self.is_free_threaded() && minor >= 14;
        let (first_line, size) = (field(code, 5, 4, MAX_OBJECT_BYTES)?, pointer(code, 9)?);
        let copies = if has_copies { Some(pointer(code, 10)?) } else { None };
        let ascii_data = in_header(text, 3, 8)?;
        let length = in_header(text, 2, 8).filter(|&it| Some(it) == in_header(bytes, 1, 8))?;
        let layout = Layout {
            minor,
            records: Records::Shims,
            interpreters: in_state(24, 2)?,
            interpreter: InterpreterLayout {
                next: in_state(48, 2)?,
                threads: in_state(48, 3)?,
                freed_codes: if minor >= 14 { Some(in_state(48, 14)?) } else { None },
            },
            thread: ThreadLayout {
                next: pointer(thread, 2)?,
                id: pointer(thread, if minor >= 15 { 8 } else { 5 })?,
                frame: pointer(thread, 4)?,
                base_frame: if minor >= 15 { Some(pointer(thread, 5)?) } else { None },
            },
            frame: FrameLayout {
                previous: in_frame(1, 8)?,
                code: in_frame(2, 8)?,
                position: in_frame(3, 8)?,
                state: in_frame(5, 1)?,
                copy_index: if has_copies { Some(in_frame(7, 4)?) } else { None },
            },
            // The table leaves some fields out. Each is at a fixed distance from one that it has.
            code: CodeLayout {
                name: pointer(code, 3)?,
                file: pointer(code, 1)?,
                line_table: pointer(code, 4)?,
                first_line,
                version: CodeVersion::InCode(first_line + 24),
                first_traceable: Some(copies.unwrap_or(size).checked_sub(16)?),
                size,
                copies,
            },
            object: ObjectLayout {
                class: in_header(object, 1, 8)?,
                class_size: pointer(class, 1)? + 8,
                class_flags: pointer(class, 3)?,
                length,
                bytes_data: in_header(bytes, 2, 8)?,
                text_state: in_header(text, 1, 4)?,
                width_shift: if has_copies { 8 } else { 2 },
                ascii_data,
                wide_data: ascii_data + 16,
            },
        };
        Some(layout)
    }
}

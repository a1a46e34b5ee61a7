//! Where one build of CPython keeps what we read. Each number is a byte offset in a structure.

/// The minor versions of Python 3 whose frames can be read.
pub const MINOR_VERSIONS: std::ops::RangeInclusive<u8> = 9..=15;

/// Each field that we read of a thread state or a code object lies within this many bytes.
pub const MAX_OBJECT_BYTES: u32 = 256;
/// Each field that we read of a frame lies within this many bytes.
pub const MAX_FRAME_BYTES: u32 = 128;

/// The `owner` of a generator's or a coroutine's frame.
pub const OWNER_GENERATOR: u8 = 1;
/// A frame with this `owner`, or a greater one, is a shim.
pub const OWNER_SHIM: u8 = 3;
/// From 3.14, these bits of a frame's reference to its code are tags.
pub const REFERENCE_TAGS: u64 = 3;

/// The offset of `current_frame` in the `_PyCFrame` of 3.11. In 3.12 it is 0.
pub const CFRAME_FRAME: u32 = 8;
/// The offset of `previous` in that structure, in 3.11 and in 3.12.
pub const CFRAME_PREVIOUS: u32 = 16;
pub const CFRAME_PREVIOUS_3_12: u32 = 8;

/// The offset of `is_entry` in a frame of 3.11. The outermost frame of each record has it set.
pub const IS_ENTRY: u32 = 68;

/// A thread's `pthread_t` is its thread pointer, or on aarch64 less than this far below it.
pub const MAX_THREAD_DESCRIPTOR_BYTES: u64 = 4096;

/// What each call of the evaluator leaves on the C stack. The address of that *record* says which
/// native frame runs which Python frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Records {
    /// Before 3.11 none is needed, since each call runs one Python frame.
    None,
    /// In 3.11 a `_PyCFrame`. These form a chain of their own.
    CFrames,
    /// From 3.12 a shim, which is a frame with no code in the chain of frames.
    Shims,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub minor: u8,
    pub records: Records,
    /// The newest interpreter, in `_PyRuntime`. The main one is in the next word.
    pub interpreters: u32,
    pub interpreter: InterpreterLayout,
    pub thread: ThreadLayout,
    pub frame: FrameLayout,
    pub code: CodeLayout,
    pub object: ObjectLayout,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InterpreterLayout {
    pub next: u32,
    pub threads: u32,
    /// From 3.14, how many code objects have been freed.
    pub freed_codes: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ThreadLayout {
    pub next: u32,
    /// The thread's `pthread_t`.
    pub id: u32,
    /// The innermost frame. In 3.11 and 3.12 it is the innermost `_PyCFrame`, which points to that.
    pub frame: u32,
    /// From 3.15, the shim that is the whole chain of a thread with no frames.
    pub base_frame: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FrameLayout {
    pub previous: u32,
    pub code: u32,
    /// A pointer to the instruction. Before 3.11 it is a 32-bit index, which in 3.9 counts bytes.
    pub position: u32,
    /// The byte `owner`. Before 3.11 it is what tells a running frame: the byte `f_executing` in 3.9,
    /// and in 3.10 the 32-bit `f_stackdepth`, which is then negative.
    pub state: u32,
    /// The 32-bit index of the thread's own copy of the bytecode.
    pub copy_index: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CodeLayout {
    /// The qualified name. Before 3.11 there is only the bare one.
    pub name: u32,
    pub file: u32,
    pub line_table: u32,
    pub first_line: u32,
    pub version: CodeVersion,
    /// The 32-bit index of the instruction before which a frame has not begun.
    pub first_traceable: Option<u32>,
    /// The type's basic size. From 3.11 the bytecode starts there.
    pub size: u32,
    /// The array of copies of the bytecode, which starts with their number.
    pub copies: Option<u32>,
}

/// Where there is a 32-bit number that no other code at the same address will have. It is 0 if none
/// has been given out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CodeVersion {
    None,
    /// In the function, which a frame's first word points to. It gets one when a call of it is warm.
    InFunction(u32),
    InCode(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ObjectLayout {
    /// The object's type.
    pub class: u32,
    /// `tp_basicsize` and `tp_flags`, in a type.
    pub class_size: u32,
    pub class_flags: u32,
    /// The length of a `str` or a `bytes`.
    pub length: u32,
    pub bytes_data: u32,
    /// The 32 bits of a string's state.
    pub text_state: u32,
    /// The first of three bits in those that give a character's width. The next bit says that the string
    /// is compact, and the one after it that it is ASCII.
    pub width_shift: u32,
    pub ascii_data: u32,
    /// The data of any other compact string. One that isn't compact has a pointer to its data here.
    pub wide_data: u32,
}

impl Layout {
    /// Returns the layout of a version that doesn't describe itself.
    pub fn of_version(minor: u8) -> Option<Self> {
        let column = usize::from(minor.checked_sub(9).filter(|&it| it < 4)?);
        let pick = |by_version: [u32; 4]| by_version[column];
        Some(Self {
            minor,
            records: [Records::None, Records::None, Records::CFrames, Records::Shims][column],
            interpreters: pick([32, 32, 40, 40]),
            interpreter: InterpreterLayout {
                next: 0,
                threads: pick([8, 8, 16, 72]),
                freed_codes: None,
            },
            thread: ThreadLayout {
                next: 8,
                id: pick([176, 176, 152, 136]),
                frame: pick([24, 24, 56, 56]),
                base_frame: None,
            },
            frame: FrameLayout {
                previous: pick([24, 24, 48, 8]),
                code: pick([32, 32, 32, 0]),
                position: pick([104, 96, 56, 56]),
                state: pick([116, 80, 69, 70]),
                copy_index: None,
            },
            code: CodeLayout {
                name: pick([112, 112, 128, 128]),
                file: pick([104, 104, 112, 112]),
                line_table: pick([120, 120, 136, 136]),
                first_line: pick([40, 40, 72, 68]),
                version: match minor {
                    11 => CodeVersion::InFunction(128),
                    12 => CodeVersion::InCode(92),
                    _ => CodeVersion::None,
                },
                first_traceable: [None, None, Some(168), Some(176)][column],
                size: pick([176, 176, 184, 192]),
                copies: None,
            },
            object: ObjectLayout {
                class: 8,
                class_size: 32,
                class_flags: 168,
                length: 16,
                bytes_data: 32,
                text_state: 32,
                width_shift: 2,
                ascii_data: pick([48, 48, 48, 40]),
                wide_data: pick([72, 72, 72, 56]),
            },
        })
    }

    /// Returns how many bytes of a frame hold all that we read.
    pub fn frame_bytes(&self) -> u32 {
        let FrameLayout { previous, code, position, state, copy_index } = self.frame;
        let last = [previous, code, position, state, copy_index.unwrap_or(0)].into_iter().max();
        (last.unwrap_or(0) + 1).next_multiple_of(8)
    }

    /// Returns the same for a thread state.
    pub fn thread_bytes(&self) -> u32 {
        let ThreadLayout { next, id, frame, base_frame } = self.thread;
        next.max(id).max(frame).max(base_frame.unwrap_or(0)) + 8
    }
}

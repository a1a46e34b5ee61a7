//! HotSpot's frames on x86-64, and the word by which a walk says what each one runs.

use ehbpf_compiler::Register;
use ehbpf_compiler::arch::x86_64::{R13, RBX};

/// The words of an interpreted frame, by their offsets from the frame pointer. `MONITORS` is the lowest.
/// It and `CALL_SP` are addresses, or in later versions negative numbers of words.
pub const MONITORS: i32 = -72;
pub const BYTECODE: i32 = -64;
pub const METHOD: i32 = -24;
/// The stack pointer of the frame's call of another Java method, or 0 if there is no such call.
pub const CALL_SP: i32 = -16;
pub const CALLER_SP: i32 = -8;
/// The caller's stack pointer is at least this far above the frame pointer. It is at the return address
/// if a method handle has popped an argument.
pub const MIN_CALLER_SP: u64 = 8;

/// In the interpreter this holds the address of the bytecode. From a call until the callee has built its
/// frame, it holds the caller's stack pointer.
pub const BYTECODE_REGISTER: Register = R13;
/// This holds the caller's stack pointer while the interpreter returns.
pub const RETURN_REGISTER: Register = RBX;
/// An adapter that the interpreter has called has its stack pointer up to this far below [`CALL_SP`]. A
/// compiled frame between them would take more.
pub const MAX_ADAPTER_BYTES: u64 = 24;
/// A compiled callee returns with the stack pointer up to this far below [`CALL_SP`], which it aligned.
pub const MAX_ALIGNMENT: u64 = 16;
/// C1 pushes the arguments of one stub, and pops them after the call. Its frame's size leaves them out.
pub const POP: u8 = 0x58;
pub const POP_MASK: u8 = 0xf8;
/// No method's bytecode is this long.
pub const MAX_BYTECODE: u64 = 1 << 16;
/// An interpreted frame may have this many bytes of locals, and as many of operands.
pub const MAX_INTERPRETED_BYTES: u64 = 1 << 20;
/// No compiled frame is larger.
pub const MAX_FRAME_BYTES: u64 = 1 << 17;

/// What a frame in the code cache runs. Its address alone doesn't say, since the interpreter runs any
/// method, and compiled code is replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    Interpreted {
        method: u64,
        /// The bits of the bytecode's address that are in [`Self::BYTECODE_MASK`].
        bytecode: u64,
    },
    Compiled {
        id: u32,
        /// Whether the frame is running, and was taken to be whole with no look at its code.
        is_guessed: bool,
    },
    /// A stub, or the interpreter while it has no frame.
    Stub,
}

impl Identity {
    /// Such a word also has the method's address, shifted left, and the bytecode's low bits.
    pub const INTERPRETED: u64 = 1 << 63;
    pub const METHOD_SHIFT: u32 = 14;
    pub const BYTECODE_MASK: u64 = 2 * MAX_BYTECODE - 1;
    /// Such a word also has the id of the compilation.
    pub const COMPILED: u64 = 1 << 62;
    pub const GUESSED: u64 = 1 << 32;

    pub fn from_word(word: u64) -> Self {
        if word & Self::INTERPRETED != 0 {
            let method = (word & !Self::INTERPRETED & !Self::BYTECODE_MASK) >> Self::METHOD_SHIFT;
            Self::Interpreted { method, bytecode: word & Self::BYTECODE_MASK }
        } else if word & Self::COMPILED != 0 {
            Self::Compiled { id: word as u32, is_guessed: word & Self::GUESSED != 0 }
        } else {
            Self::Stub
        }
    }
}

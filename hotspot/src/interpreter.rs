//! Reads the interpreted frame that the frame pointer points to.
//!
//! Compiled code may leave the frame pointer alone, so that frame needn't be the innermost.

use ehbpf_compiler::jit::JitFrame;

use crate::code_cache::CodeCache;
use crate::frame::*;

#[derive(Clone, Copy)]
pub(crate) struct InterpretedFrame {
    method: u64,
    bytecode: u64,
    call_sp: u64,
}

impl InterpretedFrame {
    /// Returns `None` unless the words at the frame pointer look like a whole interpreted frame.
    pub fn read(
        frame: &JitFrame,
        stack: &mut dyn FnMut(u64) -> Option<u64>,
        cache: &CodeCache,
    ) -> Option<Self> {
        let (fp, sp) = (frame.registers.get(frame.registers.arch().fp())?, frame.registers.sp());
        let mut word = |offset: i32| stack(fp.wrapping_add_signed(offset.into()));
        let absolute =
            |word: u64| if (word as i64) < 0 { fp.wrapping_add(word << 3) } else { word };
        let variable_bytes = fp.wrapping_add_signed(MONITORS.into()).wrapping_sub(sp);
        let is_frame = variable_bytes <= MAX_INTERPRETED_BYTES
            && absolute(word(MONITORS)?).wrapping_sub(sp) <= variable_bytes
            && word(CALLER_SP)?.wrapping_sub(fp).wrapping_sub(MIN_CALLER_SP)
                <= MAX_INTERPRETED_BYTES
            && cache.contains(word(8)?);
        is_frame.then(|| {
            Some(Self {
                method: word(METHOD)?,
                bytecode: word(BYTECODE)?,
                call_sp: absolute(word(CALL_SP)?),
            })
        })?
    }

    /// Returns whether there is no compiled frame between this one and the interpreter's `frame`. So a
    /// method that has yet to build its frame, or has left it, counts as its caller.
    pub fn is_innermost(self, frame: &JitFrame) -> bool {
        let held = [BYTECODE_REGISTER, RETURN_REGISTER].map(|it| frame.registers.get(it));
        self.call_sp == 0
            || self.call_sp.wrapping_sub(frame.registers.sp()) <= MAX_ALIGNMENT
            || held.contains(&Some(self.call_sp))
    }

    /// Returns whether a running stub is the adapter through which this frame calls compiled code.
    pub fn has_called_adapter(self, stub: &JitFrame) -> bool {
        stub.is_pc_exact
            && stub.registers.get(BYTECODE_REGISTER) == Some(self.call_sp)
            && self.call_sp.wrapping_sub(stub.registers.sp()) <= MAX_ADAPTER_BYTES
    }

    /// The interpreter saves its bytecode's address only for a call, so a running frame's is in a register.
    pub fn identity(self, frame: &JitFrame) -> Identity {
        let is_near = |live: &u64| {
            live.wrapping_sub(self.bytecode).wrapping_add(MAX_BYTECODE) < 2 * MAX_BYTECODE
        };
        let live = frame
            .registers
            .get(BYTECODE_REGISTER)
            .filter(|live| frame.is_pc_exact && is_near(live));
        Identity::Interpreted {
            method: self.method,
            bytecode: live.unwrap_or(self.bytecode) & Identity::BYTECODE_MASK,
        }
    }
}

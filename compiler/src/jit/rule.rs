//! The rule for one address of JIT code, in the form that both BPF and the user-space walker read.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::arch::{Arch, MAX_FRAME_POINTER_DISTANCE};
use crate::rule::Register;
use crate::walk::{Incomplete, Registers};

/// The most callee-saved registers on any architecture.
const MAX_SAVED: usize = Arch::Aarch64.callee_saved().len();

/// ```text
/// sp       = base + sp_offset
/// pc       = *(base + return_address), or the register of that number with IN_REGISTER
/// saved[i] = *(base + 8 * saved[i]), for the callee-saved registers in their order
/// ```
///
/// A flag may make any of the three count from `*(base + saved_sp)` instead, as in a realigned frame.
///
/// The new sp is the one that the caller finds after the return, when the callee has popped any
/// arguments. The caller's own rule counts from there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct JitRule {
    pub sp_offset: i32,
    pub return_address: i32,
    pub saved_sp: i32,
    pub saved: [i16; MAX_SAVED],
    /// The stack pointer, or a callee-saved register.
    pub base: u8,
    pub flags: u8,
}

impl JitRule {
    /// These two values in `saved` are not offsets.
    pub const UNCHANGED: i16 = i16::MAX;
    pub const LOST: i16 = i16::MIN;

    pub const IN_REGISTER: u8 = 1;
    /// The new sp is only a lower bound.
    pub const INEXACT: u8 = 2;
    /// There is no rule, so a stack ends here.
    pub const MISSING: u8 = 4;
    /// There is no rule yet, and it takes a copy of the stack to find one.
    pub const UNDECIDED: u8 = 8;
    /// With [`Self::INEXACT`]: a native caller may take the new sp as it is. That is so after a step
    /// by the frame pointer, unless the architecture lets a frame record lie anywhere in its frame.
    pub const USUAL_SP: u8 = 16;
    pub const SP_FROM_SAVED_SP: u8 = 32;
    pub const PC_FROM_SAVED_SP: u8 = 64;
    pub const REGISTERS_FROM_SAVED_SP: u8 = 128;
    pub const USES_SAVED_SP: u8 =
        Self::SP_FROM_SAVED_SP | Self::PC_FROM_SAVED_SP | Self::REGISTERS_FROM_SAVED_SP;

    pub const MISSING_RULE: Self = Self::with_flags(Self::MISSING);

    pub(super) const fn with_flags(flags: u8) -> Self {
        Self {
            sp_offset: 0,
            return_address: 0,
            saved_sp: 0,
            saved: [Self::LOST; _],
            base: 0,
            flags,
        }
    }

    /// Returns the step by the frame pointer.
    pub const fn frame_pointer(arch: Arch) -> Self {
        let is_usual = if arch.link().is_none() { Self::USUAL_SP } else { 0 };
        let mut rule = Self::with_flags(Self::INEXACT | is_usual);
        (rule.base, rule.saved[0], rule.return_address, rule.sp_offset) = (arch.fp().0, 0, 8, 16);
        rule
    }

    pub(crate) fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// Returns the offset of the frame record, if the caller's frame pointer is saved just below the
    /// return address.
    pub(crate) fn frame_record(&self) -> Option<i32> {
        let offset = 8 * i32::from(self.saved[0]);
        let is_saved = ![Self::UNCHANGED, Self::LOST].contains(&self.saved[0]);
        let elsewhere = Self::IN_REGISTER | Self::PC_FROM_SAVED_SP | Self::REGISTERS_FROM_SAVED_SP;
        (is_saved && !self.has(elsewhere) && offset + 8 == self.return_address).then_some(offset)
    }

    /// Returns whether the step by the frame pointer finds the same caller.
    pub(super) fn follows_frame_pointer(&self, arch: Arch) -> bool {
        self.base == arch.fp().0 && self.frame_record() == Some(0)
    }

    /// Returns the same rule for a frame pointer that is `offset` bytes above the base.
    pub(super) fn based_on_frame_pointer(self, arch: Arch, offset: i32) -> Self {
        let moved = |place: i16| match place {
            Self::UNCHANGED | Self::LOST => place,
            _ => Self::slot(8 * i32::from(place) - offset),
        };
        Self {
            sp_offset: self.sp_offset - if self.has(Self::SP_FROM_SAVED_SP) { 0 } else { offset },
            saved_sp: self.saved_sp - offset,
            return_address: self.return_address - offset,
            saved: self.saved.map(moved),
            base: arch.fp().0,
            ..self
        }
    }

    /// Returns the value in `saved` for a register that is `offset` bytes from the base.
    pub(super) fn slot(offset: i32) -> i16 {
        let words = i16::try_from(offset / 8).ok().filter(|_| offset % 8 == 0);
        words.filter(|&words| words != Self::UNCHANGED).unwrap_or(Self::LOST)
    }

    /// Replaces a frame's registers with its caller's.
    pub(crate) fn apply(
        &self,
        frame: &mut JitFrame,
        read: &mut dyn FnMut(u64) -> Option<u64>,
    ) -> Result<(), Incomplete> {
        let (arch, registers) = (frame.registers.arch(), &mut frame.registers);
        let base = registers.get(Register(self.base)).map(|base| base & !arch.tag_mask());
        let is_usable = |base: &u64| match self.base == arch.sp().0 {
            true => frame.is_sp_exact,
            false => {
                base.is_multiple_of(8)
                    && base.wrapping_sub(registers.sp()) <= MAX_FRAME_POINTER_DISTANCE
            }
        };
        let base = base.filter(is_usable).filter(|_| !self.has(Self::MISSING | Self::UNDECIDED));
        let base = base.ok_or(Incomplete::NoFramePointer)?;
        let saved_sp = match self.has(Self::USES_SAVED_SP) {
            true => read(base.wrapping_add_signed(self.saved_sp.into())),
            false => Some(base),
        };
        let saved_sp = saved_sp.ok_or(Incomplete::UnreadableStack)? & !arch.tag_mask();
        if saved_sp.wrapping_sub(registers.sp()) > MAX_FRAME_POINTER_DISTANCE {
            return Err(Incomplete::NoFramePointer);
        }
        let at = |flag, offset: i32| {
            (if self.has(flag) { saved_sp } else { base }).wrapping_add_signed(offset.into())
        };
        let pc = match self.has(Self::IN_REGISTER) {
            true => registers.cell(self.return_address as u8).ok_or(Incomplete::LostRegister)?,
            false => read(at(Self::PC_FROM_SAVED_SP, self.return_address))
                .ok_or(Incomplete::UnreadableStack)?,
        } & !registers.stripped;
        if pc == 0 {
            return Err(Incomplete::NoFramePointer);
        }
        registers.keep_only(arch.jit_cells());
        for (register, place) in arch.callee_saved().iter().zip(self.saved) {
            match place {
                Self::UNCHANGED => {}
                Self::LOST => registers.put(register.0, None),
                _ => {
                    let address = at(Self::REGISTERS_FROM_SAVED_SP, 8 * i32::from(place));
                    registers.put(register.0, read(address));
                }
            }
        }
        registers.put(arch.pc().0, Some(pc));
        registers.put(arch.sp().0, Some(at(Self::SP_FROM_SAVED_SP, self.sp_offset)));
        (frame.is_pc_exact, frame.is_sp_exact) = (false, !self.has(Self::INEXACT));
        if !frame.is_sp_exact && !self.has(Self::USUAL_SP) {
            registers.keep_only(!(1 << arch.sp().0));
        }
        Ok(())
    }
}

/// A frame of JIT code that is to be unwound.
#[derive(Clone, Copy)]
pub struct JitFrame {
    pub registers: Registers,
    /// Whether the pc is that of the next instruction to run, and not a return address.
    pub is_pc_exact: bool,
    /// Whether the stack pointer is the one that the code at the pc will find.
    pub is_sp_exact: bool,
}

impl JitFrame {
    pub fn lookup_address(&self) -> u64 {
        self.registers.pc().wrapping_sub(u64::from(!self.is_pc_exact))
    }
}

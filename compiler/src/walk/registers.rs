//! The registers of one frame.

use super::descent::Descents;
use crate::arch::Arch;
use crate::rule::Register;
use crate::table::layout::CELLS;

/// The registers of a frame, each known or not.
#[derive(Clone, Copy, Debug)]
pub struct Registers {
    values: [u64; CELLS],
    /// A bitmap of the known cells. If the stack pointer isn't known, its value is a lower bound.
    pub(super) known: u64,
    /// The bits of a return address that aren't part of the address.
    pub(crate) stripped: u64,
    pub(super) descents: Descents,
    arch: Arch,
}

impl Registers {
    /// Creates the registers of a thread on the host architecture, from the three that most frames
    /// need. Set the others too if you have them, above all aarch64's x30, which holds a leaf
    /// function's return address.
    pub fn new(pc: u64, sp: u64, fp: u64) -> Self {
        let mut registers = Self::of(Arch::HOST, pc, sp);
        registers.set(Arch::HOST.fp(), fp);
        registers
    }

    /// Creates the registers of a thread on any architecture. Only the pc and sp are known.
    pub fn of(arch: Arch, pc: u64, sp: u64) -> Self {
        let descents = Descents::default();
        let mut registers = Self { values: [0; CELLS], known: 0, stripped: 0, descents, arch };
        registers.set_pointer_auth_mask(arch.usual_pointer_auth_mask());
        registers.set(arch.pc(), pc);
        registers.set(arch.sp(), sp);
        registers
    }

    /// Sets a general register, the pc, the thread pointer or aarch64's VG. Others are ignored.
    pub fn set(&mut self, register: Register, value: u64) {
        if let Some(cell) = self.arch.cell(register) {
            self.put(cell, Some(value));
        }
    }

    /// Sets which bits of a return address hold its pointer authentication code on aarch64: the
    /// `insn_mask` of ptrace's `NT_ARM_PAC_MASK`. By default, addresses are assumed to have 48
    /// bits.
    pub fn set_pointer_auth_mask(&mut self, mask: u64) {
        self.stripped = mask | self.arch.tag_mask();
    }

    /// The value of a register, if it is known.
    pub fn get(&self, register: Register) -> Option<u64> {
        self.cell(self.arch.cell(register)?)
    }

    /// The architecture that the registers belong to.
    #[inline]
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// The program counter.
    #[inline]
    pub fn pc(&self) -> u64 {
        self.values[usize::from(self.arch.pc().0)]
    }

    /// The stack pointer, without any tag.
    #[inline]
    pub fn sp(&self) -> u64 {
        self.values[usize::from(self.arch.sp().0)]
    }

    #[inline]
    pub(crate) fn cell(&self, cell: u8) -> Option<u64> {
        let value = *self.values.get(usize::from(cell))?;
        (self.known >> cell & 1 != 0).then_some(value)
    }

    /// Forgets the cells that are not in the mask.
    pub(crate) fn keep_only(&mut self, cells: u64) {
        self.known &= cells;
    }

    #[inline]
    pub(crate) fn put(&mut self, cell: u8, value: Option<u64>) {
        // Clear the stack pointer's tag: a frame's sp is compared with its caller's, which may have
        // another tag.
        let tag = if cell == self.arch.sp().0 { self.arch.tag_mask() } else { 0 };
        self.values[usize::from(cell)] = value.unwrap_or(0) & !tag;
        self.known = self.known & !(1 << cell) | u64::from(value.is_some()) << cell;
    }
}

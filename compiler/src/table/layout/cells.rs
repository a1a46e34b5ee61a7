//! Numbers the values that steps and bytecode read, which are called *cells*. Up to the pc, a
//! cell's number is the DWARF number of its register. The thread pointer, aarch64's VG, the CFA and
//! the load bias follow.

use crate::arch::Arch;
use crate::expression::Op;
use crate::rule::Register;

/// The most cells on any architecture.
pub const CELLS: usize = Arch::Aarch64.cells();

#[doc(hidden)]
impl Arch {
    #[inline]
    pub const fn thread_pointer_cell(self) -> u8 {
        self.pc().0 + 1
    }

    /// Returns the CFA's cell. All lower cells hold registers.
    #[inline]
    pub const fn cfa_cell(self) -> u8 {
        self.thread_pointer_cell() + self.special_registers().len() as u8
    }

    #[inline]
    pub const fn bias_cell(self) -> u8 {
        self.cfa_cell() + 1
    }

    pub const fn cells(self) -> usize {
        self.bias_cell() as usize + 1
    }

    /// Returns a mask of the cells that stay known in the caller if no step sets them.
    ///
    /// The link register is excluded, since the call overwrote it. Scratch registers are included:
    /// CFI that relies on one at a call, as OpenSSL's does on rax, implies that the callee
    /// preserves it.
    #[inline]
    pub const fn preserved_cells(self) -> u64 {
        let all = (1 << self.cfa_cell()) - 1;
        match self.link() {
            Some(link) => all & !(1 << link.0),
            None => all,
        }
    }

    /// Returns a mask of the cells that are known after a frame-pointer step, which can't recover
    /// any other saved register.
    pub const fn frame_pointer_cells(self) -> u64 {
        1 << self.fp().0 | 1 << self.sp().0 | ((1 << self.cfa_cell()) - (1 << self.pc().0))
    }

    /// Returns a mask of the cells that may be known after a step out of JIT code.
    pub fn jit_cells(self) -> u64 {
        let callee_saved = self.callee_saved().iter();
        callee_saved.fold(self.frame_pointer_cells(), |cells, register| cells | 1 << register.0)
    }

    /// Returns whether a rule may restore this cell. The pc is excluded, since its rule is the
    /// return address.
    #[inline]
    pub const fn is_restorable(self, cell: u8) -> bool {
        cell < self.cfa_cell() && cell != self.pc().0 && cell != self.thread_pointer_cell()
    }

    /// Whether a walk ends if the step for this cell fails.
    pub const fn is_vital(self, cell: u8) -> bool {
        cell == self.cfa_cell() || cell == self.sp().0 || cell == self.pc().0
    }

    /// Returns the cell that holds a register, if there is one.
    #[inline]
    pub fn cell(self, register: Register) -> Option<u8> {
        if register <= self.pc() {
            return Some(register.0);
        }
        let index = self.special_registers().iter().position(|special| special.0 == register)?;
        Some(self.thread_pointer_cell() + index as u8)
    }

    /// Returns the register that a cell holds, if it holds one.
    pub fn register(self, cell: u8) -> Option<Register> {
        match cell.checked_sub(self.thread_pointer_cell()) {
            None => Some(Register(cell)),
            Some(index) => Some(self.special_registers().get(usize::from(index))?.0),
        }
    }

    /// Returns the cell that an operation pushes, if it pushes one.
    pub fn input_cell(self, op: Op) -> Option<u8> {
        match op {
            Op::Register(register) => self.cell(register),
            Op::Cfa => Some(self.cfa_cell()),
            Op::Bias => Some(self.bias_cell()),
            _ => None,
        }
    }
}

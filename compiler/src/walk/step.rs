//! One step from a frame to its caller, with all registers.

use super::{Incomplete, Outcome, Registers, frame_pointer};
use crate::arch::Arch;
use crate::expression::{BinaryOp, EvaluationError, Evaluator, Op};
use crate::table::Table;
use crate::table::layout::*;

impl Table {
    /// Replaces a frame's registers with its caller's by the rule `word`, or returns why the walk
    /// ends. `exact` says that the frame's pc is not a return address, and the result says the same
    /// of the caller's pc.
    #[doc(hidden)]
    pub fn step(
        &self,
        word: RuleWord,
        bias: u64,
        registers: &mut Registers,
        exact: bool,
        read: &mut impl FnMut(u64) -> Option<u64>,
    ) -> Result<bool, Outcome> {
        if registers.arch() != self.arch() {
            Err(Incomplete::BadBinary)?;
        }
        match word.kind() {
            RuleKind::NoCfi => Err(Incomplete::NoCfi)?,
            RuleKind::Unsupported => Err(Incomplete::UnsupportedCfi)?,
            RuleKind::Pending => Err(Incomplete::NotReady)?,
            RuleKind::Outermost => Err(Outcome::Whole)?,
            RuleKind::Sp | RuleKind::Fp => simple(word, registers, read)?,
            RuleKind::FramePointer => frame_pointer::step(registers, exact, read)?,
            RuleKind::Extended => return self.extended_step(word, bias, registers, read),
        }
        Ok(false)
    }

    fn extended_step(
        &self,
        word: RuleWord,
        bias: u64,
        caller: &mut Registers,
        read: &mut dyn FnMut(u64) -> Option<u64>,
    ) -> Result<bool, Outcome> {
        let (flags, steps) = self.record(word).ok_or(Incomplete::UnsupportedCfi)?;
        let arch = self.arch();
        let mut frame = StepInputs { cells: *caller, read };
        frame.cells.put(arch.bias_cell(), Some(bias));
        caller.known &= arch.preserved_cells();
        for step in steps {
            let value = match frame.compute(self, step) {
                Ok(value) => Some(value),
                Err(EvaluationError::Outermost) => return Err(Outcome::Whole),
                Err(_) if !arch.is_vital(step.target) => None,
                Err(EvaluationError::LostRegister) => Err(Incomplete::LostRegister)?,
                Err(EvaluationError::Unreadable) => Err(Incomplete::UnreadableStack)?,
                Err(EvaluationError::Invalid) => Err(Incomplete::UnsupportedCfi)?,
            };
            if step.target == arch.cfa_cell() {
                frame.cells.put(arch.cfa_cell(), value);
                caller.put(arch.sp().0, value);
            } else {
                caller.put(step.target, value);
            }
        }
        caller.set(arch.pc(), caller.pc() & !caller.stripped);
        let (old, new) = (frame.cells.sp(), caller.sp());
        let moved =
            new > old || flags & MAY_SWITCH_STACK != 0 || (new == old && flags & MAY_KEEP_SP != 0);
        if !moved {
            caller.descents.add(old, new)?;
        }
        if caller.pc() == 0 {
            Err(Incomplete::BadFrame)?;
        }
        Ok(flags & SIGNAL != 0)
    }
}

/// The registers that simple rules need.
#[derive(Clone, Copy)]
pub(super) struct CoreRegisters {
    pub pc: u64,
    pub sp: u64,
    pub fp: Option<u64>,
    link: Option<u64>,
    stripped: u64,
}

impl CoreRegisters {
    #[inline]
    pub fn of(registers: &Registers) -> Self {
        let arch = registers.arch();
        Self {
            pc: registers.pc(),
            sp: registers.sp(),
            fp: registers.cell(arch.fp().0),
            link: arch.link().and_then(|link| registers.cell(link.0)),
            stripped: registers.stripped,
        }
    }

    /// Computes the caller's registers by a [`RuleKind::Sp`] or [`RuleKind::Fp`] rule. If the
    /// frame pointer leads to a CFA that is no higher, `descend` decides whether to go on.
    #[inline(always)]
    pub fn caller(
        self,
        arch: Arch,
        word: RuleWord,
        read: &mut impl FnMut(u64) -> Option<u64>,
        descend: impl FnOnce(u64) -> Result<(), Incomplete>,
    ) -> Result<Self, Incomplete> {
        let is_by_sp = word.0 & KIND_MASK == RuleKind::Sp as u64;
        let base = if is_by_sp { self.sp } else { self.fp.ok_or(Incomplete::LostRegister)? };
        let cfa = base.wrapping_add(word.operand()) & !arch.tag_mask();
        let mut saved =
            |depth: u64| read(cfa.wrapping_sub(depth)).ok_or(Incomplete::UnreadableStack);
        let return_depth = word.return_depth(arch);
        if cfa <= self.sp && (cfa < self.sp || return_depth.is_some()) {
            if is_by_sp {
                return Err(Incomplete::BadFrame);
            }
            descend(cfa)?;
        }
        let mut pc = match return_depth {
            Some(depth) => saved(depth)?,
            None => self.link.ok_or(Incomplete::LostRegister)?,
        };
        let fp = match word.fp_depth(arch) {
            None => self.fp,
            Some(depth) => Some(saved(depth)?),
        };
        if arch.tag_mask() != 0 {
            pc &= !self.stripped;
        }
        if pc == 0 {
            return Err(Incomplete::BadFrame);
        }
        Ok(Self { pc, sp: cfa, fp, link: None, ..self })
    }
}

fn simple(
    word: RuleWord,
    registers: &mut Registers,
    read: &mut impl FnMut(u64) -> Option<u64>,
) -> Result<(), Incomplete> {
    let (arch, mut core) = (registers.arch(), CoreRegisters::of(registers));
    if registers.cell(arch.sp().0).is_none() && word.kind() == RuleKind::Sp {
        arch.link().ok_or(Incomplete::NoFramePointer)?;
        core.sp = frame_pointer::recover_sp(registers, word)?;
    }
    let descend = |cfa| registers.descents.add(core.sp, cfa);
    let CoreRegisters { pc, sp, fp, .. } = core.caller(arch, word, read, descend)?;
    registers.known &= arch.preserved_cells();
    registers.put(arch.pc().0, Some(pc));
    registers.put(arch.sp().0, Some(sp));
    registers.put(arch.fp().0, fp);
    for (register, place) in word.saved(arch) {
        match place {
            SavedLocation::Unchanged => {}
            SavedLocation::Lost => registers.put(register.0, None),
            SavedLocation::Below(depth) => registers.put(register.0, read(sp.wrapping_sub(depth))),
        }
    }
    Ok(())
}

/// The registers and memory that an extended rule's steps and bytecode read.
struct StepInputs<'a> {
    cells: Registers,
    read: &'a mut dyn FnMut(u64) -> Option<u64>,
}

impl StepInputs<'_> {
    fn compute(&mut self, table: &Table, step: &RuleStep) -> Result<u64, EvaluationError> {
        let base = self.cells.cell(step.base).ok_or(EvaluationError::LostRegister)?;
        let sum = base.wrapping_add_signed(step.operand.into());
        match step.kind {
            step::ADD => Ok(sum),
            step::LOAD => self.load(sum, 8),
            step::PLT if self.cells.pc() & PLT_MASK >= step.detail.into() => Ok(sum),
            step::PLT => Ok(base),
            step::RUN => table.bytecode(step).ok_or(EvaluationError::Invalid)?.evaluate(self),
            _ => Err(EvaluationError::LostRegister),
        }
    }
}

impl Evaluator for StepInputs<'_> {
    type Value = u64;

    fn constant(value: u64) -> u64 {
        value
    }

    fn input(&mut self, op: Op) -> Result<u64, EvaluationError> {
        let cell = self.cells.arch().input_cell(op).ok_or(EvaluationError::Invalid)?;
        self.cells.cell(cell).ok_or(EvaluationError::LostRegister)
    }

    fn load(&mut self, address: u64, size: u8) -> Result<u64, EvaluationError> {
        let word = (self.read)(address).ok_or(EvaluationError::Unreadable)?;
        Ok(word & u64::MAX >> (64 - 8 * u32::from(size)))
    }

    fn binary(&mut self, op: BinaryOp, a: u64, b: u64) -> Option<u64> {
        op.apply(a, b)
    }

    fn is_true(value: u64) -> Option<bool> {
        Some(value != 0)
    }
}

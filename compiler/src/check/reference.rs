//! Computes the caller's registers with gimli alone, as the reference for the table.

use std::cell::Cell;

use gimli::{
    CfaRule, Encoding, EndianSlice, EvaluationResult, LittleEndian, Location, RegisterRule,
    UnwindExpression, UnwindSection, UnwindTableRow, Value,
};

use super::GimliStorage;
use super::synthetic::{StepResult, SyntheticState};
use crate::rule::Register;
use crate::walk::Registers;

pub(super) type Reader<'a> = EndianSlice<'a, LittleEndian>;

/// The most operations that gimli runs for one state. It is enough to expose a loop that a walker
/// cuts short.
const MAX_ITERATIONS: u32 = 4 * crate::expression::MAX_STEPS as u32;

/// One row of gimli's table, and what is needed to evaluate it.
pub(super) struct ReferenceRow<'a, 'r, S> {
    pub section: &'r S,
    pub cie: &'r gimli::CommonInformationEntry<Reader<'a>>,
    pub row: &'r UnwindTableRow<usize, GimliStorage>,
}

impl<'a, S: UnwindSection<Reader<'a>>> ReferenceRow<'a, '_, S> {
    pub fn has_expression(&self) -> bool {
        let is_expression =
            |rule: &_| matches!(rule, RegisterRule::Expression(_) | RegisterRule::ValExpression(_));
        matches!(self.row.cfa(), CfaRule::Expression(_))
            || self.row.registers().any(|(_, rule)| is_expression(rule))
    }

    /// Unwinds one frame. Returns `None` if gimli can't tell, as when a loop doesn't end on the
    /// synthetic values.
    pub fn step(&self, input: &SyntheticState) -> Option<StepResult> {
        if self.row.register(self.cie.return_address_register()) == Some(RegisterRule::Undefined) {
            return Some(StepResult::Outermost);
        }
        let gave_up = Cell::new(false);
        let step = self.caller(input, &gave_up).unwrap_or(StepResult::Failed);
        (!gave_up.get()).then_some(step)
    }

    fn caller(&self, input: &SyntheticState, gave_up: &Cell<bool>) -> Option<StepResult> {
        let arch = input.registers.arch();
        let cfa = match self.row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                value_of(input, *register)?.wrapping_add_signed(*offset)
            }
            CfaRule::Expression(expression) => self.evaluate(expression, input, None, gave_up)?,
        };
        let column = |register: gimli::Register| match self.row.register(register) {
            None | Some(RegisterRule::SameValue | RegisterRule::Undefined)
                if register.0 == arch.sp().0.into() =>
            {
                Some(cfa)
            }
            None | Some(RegisterRule::SameValue) if register.0 != arch.pc().0.into() => {
                value_of(input, register)
            }
            Some(RegisterRule::Offset(offset)) => {
                Some(input.memory(cfa.wrapping_add_signed(offset)))
            }
            Some(RegisterRule::ValOffset(offset)) => Some(cfa.wrapping_add_signed(offset)),
            Some(RegisterRule::Register(other)) => value_of(input, other),
            Some(RegisterRule::Expression(e)) => {
                Some(input.memory(self.evaluate(&e, input, Some(cfa), gave_up)?))
            }
            Some(RegisterRule::ValExpression(e)) => self.evaluate(&e, input, Some(cfa), gave_up),
            _ => None,
        };
        let dwarf = |register: Register| gimli::Register(register.0.into());
        let signal = self.cie.is_signal_trampoline();
        let return_column = self.cie.return_address_register();
        let pc = column(return_column)? & !(arch.usual_pointer_auth_mask() | arch.tag_mask());
        let mut registers = Registers::of(arch, pc, column(dwarf(arch.sp()))?);
        // The call overwrote the link register, so it can be recovered only if it has a rule of its
        // own.
        let is_overwritten = |register: Register| {
            arch.link() == Some(register)
                && (dwarf(register) == return_column
                    || matches!(
                        self.row.register(dwarf(register)),
                        None | Some(RegisterRule::SameValue)
                    ))
        };
        for cell in (0..arch.cfa_cell()).filter(|&cell| arch.is_restorable(cell)) {
            let register = arch.register(cell)?;
            if let Some(value) = column(dwarf(register)).filter(|_| !is_overwritten(register)) {
                registers.set(register, value);
            }
        }
        Some(StepResult::caller(&registers, signal))
    }

    fn evaluate(
        &self,
        expression: &UnwindExpression<usize>,
        input: &SyntheticState,
        cfa: Option<u64>,
        gave_up: &Cell<bool>,
    ) -> Option<u64> {
        let encoding: Encoding = self.cie.encoding();
        let mut evaluation = expression.get(self.section).ok()?.evaluation(encoding);
        evaluation.set_max_iterations(MAX_ITERATIONS);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut state = evaluation.evaluate();
        loop {
            // libgcc and we treat a `DW_OP_reg` in the middle of an expression as a value, but
            // gimli rejects it.
            if matches!(state, Err(gimli::Error::InvalidExpressionTerminator(_))) {
                gave_up.set(true);
            }
            state = match state.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresMemory {
                    address,
                    size: size @ 1..=8,
                    space: None,
                    ..
                } => {
                    let mut bytes = input.memory(address).to_le_bytes();
                    bytes[usize::from(size)..].fill(0);
                    evaluation.resume_with_memory(Value::Generic(u64::from_le_bytes(bytes)))
                }
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(value_of(input, register)?))
                }
                EvaluationResult::RequiresRelocatedAddress(address) => evaluation
                    .resume_with_relocated_address(address.wrapping_add(SyntheticState::BIAS)),
                _ => return None,
            };
            // Give up only once the expression has read an input. A loop that hits the limit before
            // that would do so on any stack.
            if matches!(state, Err(gimli::Error::TooManyIterations)) {
                gave_up.set(true);
            }
        }
        match evaluation.as_result() {
            [piece] => match piece.location {
                Location::Address { address } => Some(address),
                Location::Register { register } => value_of(input, register),
                _ => None,
            },
            _ => None,
        }
    }
}

fn value_of(input: &SyntheticState, register: gimli::Register) -> Option<u64> {
    input.registers.get(Register(register.0.try_into().ok()?))
}

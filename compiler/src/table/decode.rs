//! Decodes rule words and extended records back to rules. A table is valid only if all of its rules
//! decode.

use super::Table;
use super::encode::{rises, sum};
use super::layout::*;
use crate::arch::Arch;
use crate::expression::{BinaryOp, Expression, Op};
use crate::rule::{Cfa, Frame, Register, RegisterRule, Rule};

impl Table {
    /// Decodes a rule word. Returns `None` for a gap or an invalid word.
    #[doc(hidden)]
    pub fn decode(&self, word: RuleWord) -> Option<Rule> {
        let arch = self.arch;
        Some(match word.kind() {
            RuleKind::NoCfi => return None,
            RuleKind::Unsupported => Rule::Unsupported,
            RuleKind::Outermost if word.0 & !KIND_MASK == 0 => Rule::Outermost,
            RuleKind::Outermost if word.0 & OVERRULED != 0 => Rule::Frame(Frame {
                outermost: true,
                ..simple(arch, arch.sp(), RuleWord(word.0 & !OVERRULED))
            }),
            RuleKind::Outermost => Rule::Frame(Frame {
                return_address: RegisterRule::Undefined,
                ..simple(arch, arch.sp(), word)
            }),
            RuleKind::Pending => Rule::Pending,
            RuleKind::FramePointer => Rule::FramePointer,
            RuleKind::Sp if !rises(arch, word) => return None,
            RuleKind::Sp => Rule::Frame(simple(arch, arch.sp(), word)),
            RuleKind::Fp => Rule::Frame(simple(arch, arch.fp(), word)),
            RuleKind::Extended => Rule::Frame(self.extended(word)?),
        })
    }

    fn extended(&self, word: RuleWord) -> Option<Frame> {
        let (flags, steps) = self.record(word)?;
        let (cfa, rest) =
            steps.split_at(steps.iter().position(|s| s.target != self.arch.cfa_cell())?);
        let (pc, registers) = rest.split_first()?;
        let sorted = registers.is_sorted_by(|a, b| a.target < b.target);
        if pc.target != self.arch.pc().0
            || !sorted
            || registers.iter().any(|s| !self.arch.is_restorable(s.target))
        {
            return None;
        }
        let mut frame = Frame::new(self.cfa(cfa)?, self.register_rule(pc)?);
        for step in registers {
            frame.registers.push((self.arch.register(step.target)?, self.register_rule(step)?));
        }
        frame.signal = flags & SIGNAL != 0;
        frame.switches_stack = flags & MAY_SWITCH_STACK != 0;
        frame.own_column = flags & OWN_COLUMN != 0;
        Some(frame)
    }

    fn cfa(&self, steps: &[RuleStep]) -> Option<Cfa> {
        use {BinaryOp::*, Op::*};
        let (first, rest) = steps.split_first()?;
        let mut expression = self.value(first).filter(|e| !e.0.contains(&Cfa))?;
        match (rest, self.arch.register(first.base)) {
            ([], Some(base)) if first.kind == step::ADD => {
                return Some(crate::Cfa::Offset(base, first.operand.into()));
            }
            ([], _) => {}
            ([second], _) if second.base == self.arch.cfa_cell() && first.kind != step::RUN => {
                expression.0.push(Const(second.operand.into()));
                match second.kind {
                    step::ADD => {}
                    step::PLT => expression.0.extend([
                        Const(i64::from(second.detail) - 1),
                        Register(self.arch.pc()),
                        Const(PLT_MASK as i64),
                        Binary(And),
                        Binary(Lt),
                        Binary(Mul),
                    ]),
                    _ => return None,
                }
                expression.0.push(Binary(Add));
            }
            _ => return None,
        }
        Some(crate::Cfa::Expression(expression))
    }

    fn register_rule(&self, step: &RuleStep) -> Option<RegisterRule> {
        let offset = step.operand.into();
        let from_cfa = step.base == self.arch.cfa_cell();
        Some(match (step.kind, from_cfa, self.arch.register(step.base)) {
            (step::LOSE, ..) if step.base == self.arch.bias_cell() => RegisterRule::Undefined,
            (step::LOAD, true, _) => RegisterRule::AtCfa(offset),
            (step::ADD, true, _) => RegisterRule::CfaPlus(offset),
            (step::ADD, _, Some(register)) if offset == 0 => RegisterRule::Register(register),
            _ => {
                let mut value = self.value(step)?;
                let skips_end = value.0.contains(&Op::Branch(value.0.len() as u16));
                match value.0.pop_if(|last| *last == Op::Load(8) && !skips_end) {
                    Some(_) => RegisterRule::At(value),
                    None => RegisterRule::Value(value),
                }
            }
        })
    }

    /// Returns the expression that a step computes.
    fn value(&self, step: &RuleStep) -> Option<Expression> {
        let cell = BytecodeOp { opcode: opcode::CELL, operand: step.base.into() };
        let mut expression = sum(cell.decode(self.arch)?, step.operand.into());
        match step.kind {
            step::ADD => {}
            step::LOAD => expression.0.push(Op::Load(8)),
            step::RUN if step.base == self.arch.bias_cell() => {
                return self.bytecode(step).filter(Expression::is_well_formed);
            }
            _ => return None,
        }
        Some(expression)
    }
}

fn simple(arch: Arch, base: Register, word: RuleWord) -> Frame {
    let saved = |depth: u64| RegisterRule::AtCfa(depth.wrapping_neg() as i64);
    let return_address =
        word.return_depth(arch).map_or(Frame::at_entry(arch).return_address, saved);
    let frame = Frame::new(Cfa::Offset(base, word.operand() as i64), return_address);
    let fp = word.fp_depth(arch).map(|depth| (arch.fp(), SavedLocation::Below(depth)));
    word.saved(arch).chain(fp).fold(frame, |frame, (register, place)| match place {
        SavedLocation::Unchanged => frame,
        SavedLocation::Lost => frame.with(register, RegisterRule::Undefined),
        SavedLocation::Below(depth) => frame.with(register, saved(depth)),
    })
}

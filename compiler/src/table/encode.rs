//! Encodes rules as rule words and extended records.

use zerocopy::IntoBytes;

use super::layout::*;
use super::shape::{ExpressionShape, recognise};
use crate::arch::Arch;
use crate::expression::{BinaryOp, Expression, Op};
use crate::rule::{Cfa, Frame, RegisterRule, Rule};

/// An encoded rule that has no offset in the table yet.
pub(super) enum Encoded {
    Word(RuleWord),
    Record { flags: u32, steps: Vec<(RuleStep, Vec<BytecodeOp>)> },
}

pub(super) fn encode(arch: Arch, rule: &Rule) -> Encoded {
    let plain = |kind| Encoded::Word(RuleWord::new(kind, 0));
    match rule {
        Rule::Unsupported => plain(RuleKind::Unsupported),
        Rule::Pending => plain(RuleKind::Pending),
        Rule::Outermost => plain(RuleKind::Outermost),
        Rule::FramePointer => plain(RuleKind::FramePointer),
        Rule::Frame(frame) if rule.is_outermost() => Encoded::Word(outermost(arch, frame)),
        Rule::Frame(frame) => simple(arch, frame)
            .map(Encoded::Word)
            .or_else(|| extended(arch, frame))
            .unwrap_or(plain(RuleKind::Unsupported)),
    }
}

impl Encoded {
    /// Appends the rule's record, if it has one, to the table. Returns its word.
    pub fn place(&self, table: &mut Vec<u8>) -> RuleWord {
        let (flags, steps) = match self {
            Self::Word(word) => return *word,
            Self::Record { flags, steps } => (*flags, steps),
        };
        let word = RuleWord::new(RuleKind::Extended, table.len() as u32);
        let record = Record { steps: steps.len() as u32, flags };
        table.extend(record.as_bytes());
        let mut code_offset = table.len() + steps.len() * size_of::<RuleStep>();
        for &(mut step, ref code) in steps {
            if step.kind == step::RUN {
                step.operand = code_offset as i32;
                code_offset += code.as_bytes().len();
            }
            table.extend(step.as_bytes());
        }
        for (_, code) in steps {
            table.extend(code.as_bytes());
        }
        word
    }
}

/// Encodes an outermost frame. No walker needs the rest of the rule, but it is kept for `dump` if
/// it fits.
fn outermost(arch: Arch, frame: &Frame) -> RuleWord {
    let ordinary = Frame { return_address: Frame::at_entry(arch).return_address, ..frame.clone() };
    let rest = simple(arch, frame).or_else(|| simple(arch, &ordinary));
    let rest = rest.filter(|word| word.kind() == RuleKind::Sp && word.0 & OVERRULED == 0);
    let mark = if frame.outermost { OVERRULED } else { 0 };
    RuleWord(rest.map_or(0, |word| word.0 & !KIND_MASK) | mark | RuleKind::Outermost as u64)
}

fn simple(arch: Arch, frame: &Frame) -> Option<RuleWord> {
    let (kind, offset) = match frame.cfa {
        _ if frame.signal || frame.switches_stack => return None,
        Cfa::Offset(base, offset) if base == arch.sp() => (RuleKind::Sp, offset),
        Cfa::Offset(base, offset) if base == arch.fp() => (RuleKind::Fp, offset),
        _ => return None,
    };
    let word = RuleWord::new(kind, offset.try_into().ok()?).with_places(arch, frame)?;
    rises(arch, word).then_some(word)
}

/// Returns whether a simple rule's frame is large enough to hold its return address, if that is on
/// the stack.
pub(super) fn rises(arch: Arch, word: RuleWord) -> bool {
    word.kind() != RuleKind::Sp || word.return_depth(arch).is_none() || word.operand() >= 8
}

type Planned = (RuleStep, Vec<BytecodeOp>);

fn extended(arch: Arch, frame: &Frame) -> Option<Encoded> {
    let mut steps = cfa_steps(arch, &frame.cfa)?;
    steps.push(register_step(arch, arch.pc().0, &frame.return_address)?);
    for (register, rule) in &frame.registers {
        let Some(cell) = arch.cell(*register).filter(|&cell| arch.is_restorable(cell)) else {
            continue;
        };
        steps.push(match register_step(arch, cell, rule) {
            None if *register != arch.sp() => data(step::LOSE, cell, arch.bias_cell(), 0)?,
            step => step?,
        });
    }
    let mut flags = 0;
    if frame.signal {
        flags |= SIGNAL | MAY_SWITCH_STACK;
    }
    if frame.switches_stack {
        flags |= MAY_SWITCH_STACK;
    }
    if !matches!(frame.return_address, RegisterRule::AtCfa(_) | RegisterRule::At(_)) {
        flags |= MAY_KEEP_SP;
    }
    if frame.own_column {
        flags |= OWN_COLUMN;
    }
    (steps.len() <= max_record_steps(arch)).then_some(Encoded::Record { flags, steps })
}

fn cfa_steps(arch: Arch, cfa: &Cfa) -> Option<Vec<Planned>> {
    let expression = match cfa {
        Cfa::Offset(register, offset) => &sum(Op::Register(*register), *offset),
        Cfa::Expression(expression) if expression.0.contains(&Op::Cfa) => return None,
        Cfa::Expression(expression) => expression,
    };
    let as_data = || match recognise(arch, expression)? {
        ExpressionShape::Loaded { cell, offset, addend } if addend != 0 => Some(vec![
            data(step::LOAD, arch.cfa_cell(), cell, offset)?,
            data(step::ADD, arch.cfa_cell(), arch.cfa_cell(), addend)?,
        ]),
        ExpressionShape::Plt { cell, offset, threshold, extra } => {
            let mut raise = data(step::PLT, arch.cfa_cell(), arch.cfa_cell(), extra)?;
            raise.0.detail = threshold;
            Some(vec![data(step::ADD, arch.cfa_cell(), cell, offset)?, raise])
        }
        _ => None,
    };
    as_data().or_else(|| Some(vec![compute(arch, arch.cfa_cell(), expression)?]))
}

fn register_step(arch: Arch, target: u8, rule: &RegisterRule) -> Option<Planned> {
    let load = |mut address: Expression| {
        address.0.push(Op::Load(8));
        address
    };
    let expression = match rule {
        RegisterRule::Undefined => return None,
        RegisterRule::AtCfa(offset) => load(sum(Op::Cfa, *offset)),
        RegisterRule::CfaPlus(offset) => sum(Op::Cfa, *offset),
        RegisterRule::Register(register) => sum(Op::Register(*register), 0),
        RegisterRule::At(address) => load(address.clone()),
        RegisterRule::Value(value) => value.clone(),
    };
    compute(arch, target, &expression)
}

/// Encodes one step that sets `target` to the value of an expression.
fn compute(arch: Arch, target: u8, expression: &Expression) -> Option<Planned> {
    let as_data = match recognise(arch, expression) {
        Some(ExpressionShape::Sum { cell, offset }) => data(step::ADD, target, cell, offset),
        Some(ExpressionShape::Loaded { cell, offset, addend: 0 }) => {
            data(step::LOAD, target, cell, offset)
        }
        _ => None,
    };
    as_data.or_else(|| {
        let (mut run, _) = data(step::RUN, target, arch.bias_cell(), 0)?;
        run.detail = expression.0.len().try_into().ok()?;
        let code = expression.0.iter().map(|&op| BytecodeOp::encode(arch, op));
        let code: Vec<_> = code.collect::<Option<_>>()?;
        let valid = expression.is_well_formed() && code.iter().all(|i| i.decode(arch).is_some());
        valid.then_some((run, code))
    })
}

fn data(kind: u8, target: u8, base: u8, operand: i64) -> Option<Planned> {
    let operand = operand.try_into().ok()?;
    Some((RuleStep { kind, target, base, detail: 0, operand }, Vec::new()))
}

pub(super) fn sum(base: Op, offset: i64) -> Expression {
    Expression(vec![base, Op::Const(offset), Op::Binary(BinaryOp::Add)])
}

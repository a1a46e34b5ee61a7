//! Rules for trampolines: code that is entered through a return address that no call pushed.
//!
//! A walker looks up the byte before a return address, so that byte needs the rule too.

use std::ops::Range;

use super::instruction_set::{Flow, Instruction, InstructionSet};
use super::layout::{outermost_unless, plus};
use crate::expression::{BinaryOp, Expression, Op};
use crate::rule::{Cfa, Frame, Register, RegisterRule, Rule};
use crate::synth::program::Program;

/// The code that a signal handler returns to.
pub struct Trampoline {
    pub start: u64,
    /// The bytes that need its rule.
    pub bytes: Range<u64>,
    pub rule: Rule,
}

/// Returns the rule for a `struct sigcontext` whose `registers` start `offset` bytes above the
/// stack pointer.
pub fn signal_frame<S: InstructionSet>(registers: &[Register], offset: i64) -> Frame {
    let slot = |register| {
        let index = registers.iter().take_while(|&&r| r != register).count();
        plus(Op::Register(S::SP), offset + 8 * index as i64)
    };
    let saved = |register| RegisterRule::At(Expression(slot(register)));
    let cfa = Cfa::Expression(Expression([slot(S::SP), vec![Op::Load(8)]].concat()));
    let mut frame = Frame::new(cfa, saved(S::PC));
    frame.signal = true;
    let others = registers.iter().filter(|r| ![S::SP, S::PC].contains(r));
    others.fold(frame, |frame, &r| frame.with(r, saved(r)))
}

/// Returns an expression that is zero if the pc is `address`.
pub fn distance_to<S: InstructionSet>(address: u64) -> Vec<Op> {
    [plus(Op::Bias, address as i64), vec![Op::Register(S::PC), Op::Binary(BinaryOp::Sub)]].concat()
}

/// Returns the rule for the instruction before an outermost trampoline, which may be another
/// function's `ret`.
pub fn before_outermost<S: InstructionSet>(program: &Program, start: u64) -> Option<Rule> {
    let before = start.checked_sub(S::INSTRUCTION_ALIGNMENT)?;
    let instruction = S::instructions(program, before).next();
    let is_exit = instruction.is_some_and(|i| i.next_ip() == start && i.flow() == Flow::Return);
    Some(match program.rule_at(before) {
        Some(Rule::Frame(frame)) if is_exit => {
            Rule::Frame(outermost_unless(distance_to::<S>(start), frame.clone()))
        }
        _ => Rule::Outermost,
    })
}

//! Finds the outermost frames of a program that zeroes the link register and then continues by tail
//! calls.
//!
//! musl does this: `_start` jumps to `_start_c`, which jumps to `__libc_start_main`. After
//! initialising the library, that jumps through a register to the function that calls `main`.

use std::ops::Range;

use super::decode::instructions;
use super::instruction::{Instruction, Operation};
use super::step::Interpreter;
use super::{Aarch64, State};
use crate::arch::aarch64::SP;
use crate::expression::{BinaryOp, Expression, Op};
use crate::rule::{Cfa, Frame, RegisterRule, Rule};
use crate::synth::analysis::instruction_set::{Flow, Instruction as _, InstructionSet};
use crate::synth::analysis::layout::plus;
use crate::synth::analysis::padding::skip_nops;
use crate::synth::analysis::value::Value;
use crate::synth::linkage::Dynamic;
use crate::synth::program::Program;

const MAX_FUNCTIONS: usize = 4;
const MAX_INSTRUCTIONS: usize = 64;

pub fn outermost_frames(program: &Program) -> Vec<(Range<u64>, Rule)> {
    let exported = Dynamic::read(program.image).exported(b"__libc_start_main");
    let starts = std::iter::once(program.image.headers.entry).chain(exported);
    starts.filter_map(|start| chain(program, start)).flatten().collect()
}

/// Follows the tail calls from `start`. Returns rows for those functions if they lead to one that
/// calls `main`.
fn chain(program: &Program, mut start: u64) -> Option<Vec<(Range<u64>, Rule)>> {
    let mut rows = Vec::new();
    for _ in 0..MAX_FUNCTIONS {
        let code = straight_line(program, start);
        let mut state = State::entry();
        for instruction in &code {
            Interpreter::default().step(&mut state, instruction);
            if let Some(Rule::Frame(frame)) = program.rule_at(instruction.address) {
                rows.push((instruction.address..instruction.next_ip(), outermost_if_zero(frame)?));
            }
        }
        let last = code.last()?;
        start = match (last.operation, Aarch64::jump_target(&state, last)) {
            (Operation::Jump(next), _) | (_, Value::Const(next)) => next,
            _ => return None,
        };
        if last.flow() == Flow::IndirectJump && code.iter().any(|i| i.flow() == Flow::Call) {
            let exit = *straight_line(program, start).last().filter(|i| i.flow() == Flow::Call)?;
            rows.push((start..exit.next_ip(), Rule::Outermost));
            return Some(rows);
        }
    }
    None
}

/// Returns the instructions up to a jump, or up to a call that is followed by another function.
fn straight_line(program: &Program, start: u64) -> Vec<Instruction> {
    let mut code = Vec::new();
    for instruction in instructions(program, start).take(MAX_INSTRUCTIONS) {
        code.push(instruction);
        let next = skip_nops::<Aarch64>(program, instruction.next_ip());
        let is_frameless =
            |rule: &Rule| matches!(rule, Rule::Frame(f) if f.cfa == Cfa::Offset(SP, 0));
        // With no symbols, a function that the entry point jumps to is marked as outermost.
        let is_outermost = |at| matches!(program.rule_at(at), Some(Rule::Outermost));
        let is_last_call = instruction.flow() == Flow::Call
            && (program.is_boundary(next)
                || program.rule_at(next).is_none_or(is_frameless)
                || is_outermost(next) && !is_outermost(instruction.address));
        if is_last_call || !instruction.falls_through() {
            break;
        }
    }
    code
}

fn outermost_if_zero(frame: &Frame) -> Option<Rule> {
    let mut ops = match frame.return_address {
        RegisterRule::Register(link) => vec![Op::Register(link)],
        RegisterRule::AtCfa(offset) => [plus(Op::Cfa, offset), vec![Op::Load(8)]].concat(),
        _ => return None,
    };
    let signature = Aarch64::ARCH.usual_pointer_auth_mask() | Aarch64::ARCH.tag_mask();
    ops.extend([Op::Const(!signature as i64), Op::Binary(BinaryOp::And)]);
    ops.extend([Op::Branch(ops.len() as u16 + 2), Op::Outermost, Op::Cfa]);
    Some(Rule::Frame(frame.clone().with(SP, RegisterRule::Value(Expression(ops)))))
}

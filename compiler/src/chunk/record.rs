//! Compiles extended rules to straight-line code, which makes up a chunk's `step`. It mirrors
//! `Table::step`.
//!
//! Values that differ between paths are passed through the [`StepState`], whose contents the
//! verifier doesn't track, so that it sees one state wherever paths join.

use std::collections::BTreeMap;

use super::tree::{dispatch, function};
use super::{EntryPoint, StepState, Stepped, cost};
use crate::Table;
use crate::expression::{BinaryOp, Expression, Op};
use crate::layout::*;
use ehbpf_ir::{Builder, Field, Helper, Int, Label, Module, Ptr, field};

const KNOWN: Field = field!(StepState, frame.known);
const CALLER_KNOWN: Field = field!(StepState, caller.known);

fn own(cell: u8) -> Field {
    field!(StepState, frame.values[cell.into()])
}

fn callers(cell: u8) -> Field {
    field!(StepState, caller.values[cell.into()])
}

/// Defines `step` for `words`, which are sorted by operand.
pub(super) fn step(module: &Module, table: &Table, words: impl Iterator<Item = RuleWord>) {
    let mut groups: Vec<Vec<_>> = Vec::new();
    let (mut total, mut in_group) = (0, 0);
    for word in words {
        let Some(cost) =
            cost::record(table, word).filter(|cost| total + cost <= cost::RECORD_BUDGET)
        else {
            continue;
        };
        total += cost;
        in_group += cost;
        match groups.last_mut() {
            Some(group) if in_group <= cost::FUNCTION_INSTRUCTIONS => {
                group.push((word.operand(), word))
            }
            _ => {
                groups.push(vec![(word.operand(), word)]);
                in_group = cost;
            }
        }
    }
    let groups: Vec<_> = groups
        .iter()
        .map(|group| {
            (group[0].0, function(module, EntryPoint::Step, |b| StepWriter::group(b, table, group)))
        })
        .collect();
    if groups.len() != 1 {
        function(module, EntryPoint::Step, |b| match groups[..] {
            [] => b.ret(Stepped::Declined as u8),
            _ => dispatch(b.param(0), &groups, |&group| {
                b.ret(b.call(group, (b.param(0), b.ptr_param(1))))
            }),
        });
    }
}

struct StepWriter<'f, 't> {
    b: &'f Builder<'f>,
    table: &'t Table,
    state: Ptr<'f>,
    /// The buffer for reads of user memory.
    buffer: Ptr<'f>,
    declined: Label<'f>,
}

impl<'f, 't> StepWriter<'f, 't> {
    fn group(b: &'f Builder<'f>, table: &'t Table, words: &[(u64, RuleWord)]) {
        let (operand, state, declined) = (b.param(0), b.ptr_param(1), b.label());
        let writer = Self { b, table, state, buffer: b.slot(8), declined };
        declined.jump_if(state.is_null());
        dispatch(operand, words, |&word| {
            declined.jump_if(operand.ne(word.operand()));
            match table.record(word) {
                Some((flags, steps)) => writer.record(flags, steps),
                None => declined.jump(),
            }
        });
        declined.place();
        b.ret(Stepped::Declined as u8);
    }

    fn record(&self, flags: u32, steps: &[RuleStep]) {
        let Self { b, state, declined, .. } = *self;
        let arch = self.table.arch();
        let is_vital = |step: &&RuleStep| arch.is_vital(step.target);
        let others = || steps.iter().filter(|step| !is_vital(step));
        let replaced = others().fold(0, |mask, step| mask | 1_u64 << step.target);
        state.store(CALLER_KNOWN, state.load(KNOWN) & (arch.preserved_cells() & !replaced));

        // A signal trampoline's frame needs its exact pc, which the driver uses only after
        // `Interrupted`. So an outermost one is left to the table walker.
        let outermost = if flags & SIGNAL == 0 { Stepped::Outermost } else { Stepped::Declined };
        for step in steps {
            let next = b.label();
            let value = self.value(step, if is_vital(&step) { declined } else { next }, outermost);
            if step.target == arch.cfa_cell() {
                state.store(own(arch.cfa_cell()), value);
                state.store(callers(arch.sp().0), value);
            } else {
                state.store(callers(step.target), value);
            }
            if !is_vital(&step) {
                state.store(CALLER_KNOWN, state.load(CALLER_KNOWN) | 1_u64 << step.target);
            }
            next.place();
        }

        let (mut pc, mut sp) = (state.load(callers(arch.pc().0)), state.load(callers(arch.sp().0)));
        if arch.tag_mask() != 0 {
            pc = pc & state.load(field!(StepState, address_mask));
            sp = sp & !arch.tag_mask();
        }
        declined.jump_if(pc.eq(0));
        if flags & MAY_SWITCH_STACK == 0 {
            let old = state.load(own(arch.sp().0));
            declined.jump_if(if flags & MAY_KEEP_SP == 0 { sp.le(old) } else { sp.lt(old) });
        }
        state.store(own(arch.pc().0), pc);
        state.store(own(arch.sp().0), sp);
        for step in others().filter(|step| step.kind != step::LOSE) {
            state.store(own(step.target), state.load(callers(step.target)));
        }
        state.store(KNOWN, state.load(CALLER_KNOWN));
        b.ret(if flags & SIGNAL == 0 { Stepped::Caller } else { Stepped::Interrupted } as u8);
    }

    fn value(&self, step: &RuleStep, failed: Label<'f>, outermost: Stepped) -> Int<'f> {
        let base = || self.cell(step.base, failed);
        match (step.kind, self.table.bytecode(step)) {
            (step::ADD, _) => base() + step.operand,
            (step::LOAD, _) => self.read(base() + step.operand, failed),
            (step::PLT, _) => {
                let in_entry = self.cell(self.table.arch().pc().0, failed) & PLT_MASK;
                base() + (!(in_entry - step.detail).sar(63) & step.operand)
            }
            (step::RUN, Some(expression)) => self.expression(&expression, failed, outermost),
            _ => {
                failed.jump();
                self.b.int(0)
            }
        }
    }

    fn cell(&self, cell: u8, failed: Label<'f>) -> Int<'f> {
        let arch = self.table.arch();
        if !arch.is_vital(cell) && cell != arch.bias_cell() {
            failed.jump_if((self.state.load(KNOWN) & 1_u64 << cell).eq(0));
        }
        self.state.load(own(cell))
    }

    fn read(&self, address: Int<'f>, failed: Label<'f>) -> Int<'f> {
        let address = match self.table.arch().tag_mask() {
            0 => address,
            tag => address & !tag,
        };
        failed.jump_if(self.b.call(Helper::ProbeReadUser, (self.buffer, 8, address)).ne(0));
        self.buffer.load64(0)
    }

    /// Emits an expression. It is well formed and branches only forward, so the stack has a fixed
    /// depth at each operation.
    fn expression(
        &self,
        expression: &Expression,
        failed: Label<'f>,
        outermost: Stepped,
    ) -> Int<'f> {
        let Self { b, state, .. } = *self;
        let ops = &expression.0;
        // At the end of the expression only the top of the stack matters.
        let save = |stack: &[Int<'f>], target: usize| {
            let kept = if target == ops.len() { &stack[stack.len() - 1..] } else { stack };
            for (depth, &value) in kept.iter().enumerate() {
                state.store(field!(StepState, stack[depth]), value);
            }
            kept.len()
        };
        let mut targets = BTreeMap::<usize, (Label<'f>, usize)>::new();
        // The stack at the current operation, or `None` if nothing falls through to it.
        let mut live = Some(Vec::new());
        for at in 0..=ops.len() {
            if let Some((label, depth)) = targets.remove(&at) {
                live.inspect(|stack| _ = save(stack, at));
                label.place();
                live = Some(
                    (0..depth).map(|depth| state.load(field!(StepState, stack[depth]))).collect(),
                );
            }
            let (Some(stack), Some(&op)) = (&mut live, ops.get(at)) else {
                continue;
            };
            match op {
                Op::Branch(target) => {
                    let condition = stack.remove(stack.len() - 1);
                    let depth = save(stack, target.into());
                    targets
                        .entry(target.into())
                        .or_insert_with(|| (b.label(), depth))
                        .0
                        .jump_if(condition.ne(0));
                    live.take_if(|_| expression.always_branches(at));
                }
                Op::Outermost => {
                    b.ret(outermost as u8);
                    live = None;
                }
                _ => self.operation(op, stack, failed),
            }
        }
        live.and_then(|mut stack| stack.pop()).unwrap_or(b.int(0))
    }

    fn operation(&self, op: Op, stack: &mut Vec<Int<'f>>, failed: Label<'f>) {
        match (op, self.table.arch().input_cell(op), &mut stack[..]) {
            (Op::Const(value), ..) => stack.push(self.b.int(value)),
            (_, Some(cell), _) => stack.push(self.cell(cell, failed)),
            (Op::Load(8), _, [.., top]) => *top = self.read(*top, failed),
            (Op::Load(size), _, [.., top]) => {
                *top = self.read(*top, failed) & ((1_u64 << (8 * size)) - 1)
            }
            (Op::Pick(below), ..) => stack.push(stack[stack.len() - 1 - usize::from(below)]),
            (Op::Drop, ..) => drop(stack.pop()),
            (Op::Swap, _, [.., a, b]) => std::mem::swap(a, b),
            (Op::Rotate, _, [.., a, b, c]) => (*a, *b, *c) = (*c, *a, *b),
            (Op::Binary(op), _, [.., a, b]) => {
                *a = binary(op, *a, *b, failed);
                stack.pop();
            }
            _ => unreachable!("a table holds only well-formed expressions"),
        }
    }
}

/// Emits a binary operator without branches, each of which could double the verifier's work.
fn binary<'f>(op: BinaryOp, a: Int<'f>, b: Int<'f>, failed: Label<'f>) -> Int<'f> {
    let ones_unless_zero = |value: Int<'f>| (value | -value).sar(63);
    let with_sign = |value: Int<'f>, sign: Int<'f>| (value ^ sign) - sign;
    if matches!(op, BinaryOp::Div | BinaryOp::Rem) {
        failed.jump_if(b.eq(0));
    }
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => {
            with_sign(with_sign(a, a.sar(63)) / with_sign(b, b.sar(63)), (a ^ b).sar(63))
        }
        BinaryOp::Rem => a % b,
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        BinaryOp::Shl => (a << (b & 63)) & !ones_unless_zero(b >> 6),
        BinaryOp::Shr => (a >> (b & 63)) & !ones_unless_zero(b >> 6),
        BinaryOp::Sar => a.sar((b | ones_unless_zero(b >> 6)) & 63),
        BinaryOp::Eq => ones_unless_zero(a ^ b) + 1,
        BinaryOp::Lt => {
            // The sign of the difference, corrected for overflow.
            let difference = a - b;
            (difference ^ ((a ^ b) & (difference ^ a))) >> 63
        }
    }
}

//! Continues a stack from `morestack` into the goroutine that needs more room.
//!
//! `morestack` saves the goroutine's registers in `g.m.curg.sched`, and calls `newstack` on the
//! thread's own stack. The offsets of these fields vary, so they come from the runtime's code: the
//! end of `systemstack` shows where `sched` is, and `gogo` shows what it holds.
//!
//! `newstack` may instead preempt the goroutine and run the scheduler, after which `curg` is some
//! other goroutine. The rule for those calls passes [`PREEMPTED`] up as the frame pointer, and the
//! stack then ends at `morestack`.

use std::ops::Range;

use ehbpf_gopclntab::GoFunction;

use super::GoConventions;
use crate::expression::{BinaryOp, Expression, Op};
use crate::rows::Rows;
use crate::rule::{Cfa, Frame, Register, RegisterRule, Row, Rule, Source};
use crate::synth::analysis::epilogue::{SymbolicState, Term};
use crate::synth::analysis::instruction_set::{Flow, Instruction};
use crate::synth::analysis::layout::outermost_unless;
use crate::synth::program::Program;

/// No real frame pointer is odd.
const PREEMPTED: i64 = 1;
/// How many functions may be taken for the scheduler. Each has at most a wrapper of the same name.
const MAX_SCHEDULERS: usize = 8;

/// The parts of the runtime that the rule for `morestack` is made from.
#[derive(Default)]
pub struct StackGrowth {
    /// The instructions of `morestack` that have left the goroutine.
    pub after_switch: Vec<Range<u64>>,
    /// The call that `systemstack` makes on the thread's own stack.
    pub borrowing_call: Option<u64>,
    gogo: Option<u64>,
    newstack: Range<u64>,
    /// The functions through which `newstack` gives up the goroutine.
    schedulers: Vec<u64>,
}

impl StackGrowth {
    pub fn note(&mut self, function: &GoFunction) {
        match function.name() {
            b"gogo" => self.gogo = Some(function.start()),
            // The wrapper that assembly calls has the same name, and comes later.
            b"runtime.newstack" if self.newstack.is_empty() => {
                self.newstack = function.start()..function.end();
            }
            b"runtime.gopreempt_m" | b"runtime.goschedImpl" | b"runtime.preemptPark"
                if self.schedulers.len() < MAX_SCHEDULERS =>
            {
                self.schedulers.push(function.start());
            }
            _ => {}
        }
    }

    /// Returns the rows that replace some of `known`, or `None` if the runtime's code isn't as
    /// expected. Stacks then end at `morestack`.
    pub fn rows<S: GoConventions>(&self, program: &Program, known: &Rows) -> Option<Rows> {
        let row = |range: Range<u64>, frame| {
            let (Range { start, end }, rule) = program.counted(range, Rule::Frame(frame));
            Row { start, end, rule, source: Source::Go }
        };
        let code = S::instructions(program, self.newstack.start);
        let preemptions = code.take_while(|i| i.ip() < self.newstack.end).filter(|i| {
            i.flow() == Flow::Call && i.target().is_some_and(|to| self.schedulers.contains(&to))
        });
        let mut rows = Vec::new();
        for call in preemptions {
            let Rule::Frame(frame) = known.rule(known.find(call.ip())?.rule) else { return None };
            let mark = RegisterRule::Value(Expression(vec![Op::Const(PREEMPTED)]));
            rows.push(row(call.ip()..call.next_ip(), frame.clone().with(S::FP, mark)));
        }
        // One call parks the goroutine, and another puts it back in the queue.
        if rows.len() < 2 {
            return None;
        }
        let is_growing = vec![Op::Register(S::FP), Op::Const(PREEMPTED), Op::Binary(BinaryOp::Sub)];
        let frame = outermost_unless(is_growing, self.goroutine::<S>(program)?);
        let code = self.after_switch.iter().take_while(|_| program.spend(1));
        rows.extend(code.map(|range| row(range.clone(), frame.clone())));
        Some(rows.into_iter().collect())
    }

    /// Returns the frame that `gogo(&g.m.curg.sched)` would resume.
    fn goroutine<S: GoConventions>(&self, program: &Program) -> Option<Frame> {
        let (back, _) =
            SymbolicState::at_exit::<S>(program, self.borrowing_call?, S::step_symbols)?;
        let sched = back.get(S::SP)?.loaded_from()?;
        let (resumed, jump) = SymbolicState::at_exit::<S>(program, self.gogo?, S::step_symbols)?;
        // The stack pointer is the first field of `sched`.
        let [buffer @ Op::Register(_)] = resumed.get(S::SP)?.loaded_from()?[..] else {
            return None;
        };
        let field = |register: Register| {
            let ops = resumed.get(register).map(Term::into_ops)?;
            let rest = ops.strip_prefix(&[buffer]).filter(|rest| rest.ends_with(&[Op::Load(8)]))?;
            Some(Expression([&sched, rest].concat()))
        };
        let value = |register| field(register).map(RegisterRule::Value);
        let mut frame =
            Frame::new(Cfa::Expression(field(S::SP)?), value(S::jump_register(&jump)?)?)
                .with(S::FP, value(S::FP)?);
        if let Some((link, holder)) = S::LINK.zip(S::MORESTACK_LINK) {
            frame = frame.with(holder, value(link)?);
        }
        frame.switches_stack = true;
        Some(frame)
    }
}

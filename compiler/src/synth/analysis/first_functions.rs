//! Finds the first functions of fibers that have no root, and whose return address is 0 instead.
//!
//! In general a return address of 0 ends no stack, since a wrong rule may read a zero too. It does
//! in a function that is made to be a fiber's first: its binary has a context switch, some code
//! stores its address, and either it can't return or that code aligns a new stack.

use std::ops::Range;

use super::discover::Discovery;
use super::instruction_set::{Flow, Instruction, InstructionSet, StoredFunction};
use super::layout::{outermost_unless, plus};
use crate::expression::Op;
use crate::rule::{Cfa, RegisterRule, Rule};

/// The most code that is read for all candidates together. It is a fraction of the smallest work
/// budget, so that a program with many callbacks doesn't spend that.
const MAX_READ_BYTES: u64 = 512 << 10;

impl<S: InstructionSet> Discovery<'_, S> {
    /// Makes each first function outermost whenever its return address is 0. `searchable` is the
    /// code that may be searched for them.
    pub(super) fn claim_first_functions(&mut self, searchable: &[Range<u64>]) {
        if self.tracer.switches.is_empty() {
            return;
        }
        let is_function = |entry| !self.extent(entry).is_empty() && self.starts_function(entry);
        let mut stored = S::stored_functions(&self.program, searchable, is_function);
        stored.sort_unstable_by_key(|function| (function.entry, !function.aligns_stack));
        stored.dedup_by_key(|function| function.entry);
        // The likeliest come first: a first function is usually short.
        stored.sort_by_cached_key(|it| (!it.aligns_stack, self.extent(it.entry).end - it.entry));
        let mut read = 0;
        for StoredFunction { entry, aligns_stack } in stored {
            let function = self.extent(entry);
            read += function.end - function.start;
            if read <= MAX_READ_BYTES && (aligns_stack || self.cannot_return(&function)) {
                self.end_stack_at_zero(function);
            }
        }
    }

    /// Returns the code of the function at `entry`, or an empty range if none starts there.
    fn extent(&self, entry: u64) -> Range<u64> {
        match self.program.function_at(entry) {
            function if function.is_empty() => entry..self.program.between_boundaries(entry).end,
            function if function.start == entry => function,
            _ => entry..entry,
        }
    }

    /// Returns whether a function never returns, or ends by switching to another fiber. A compiler
    /// doesn't know that such a switch is the last.
    fn cannot_return(&self, function: &Range<u64>) -> bool {
        let mut has_exit = false;
        let code = S::instructions(&self.program, function.start);
        for instruction in code.take_while(|i| i.ip() < function.end) {
            let target = instruction.target();
            if target.is_some_and(|target| self.tracer.switches.contains(&target)) {
                return true;
            }
            has_exit |= match instruction.flow() {
                Flow::Return | Flow::IndirectJump => true,
                Flow::Jump => target.is_some_and(|target| !function.contains(&target)),
                _ => false,
            };
        }
        !has_exit
    }

    fn end_stack_at_zero(&mut self, function: Range<u64>) {
        let program = &self.program;
        let mut runs: Vec<(Range<u64>, &Rule)> = Vec::new();
        let code = S::instructions(program, function.start);
        for instruction in code.take_while(|i| i.next_ip() <= function.end) {
            // The address of a `ret` may also stand for a trampoline that follows it.
            let rule = program.rule_at(instruction.ip());
            let Some(rule) = rule.filter(|_| instruction.flow() != Flow::Return) else { continue };
            match runs.last_mut() {
                Some((run, same)) if run.end == instruction.ip() && *same == rule => {
                    run.end = instruction.next_ip();
                }
                _ => runs.push((instruction.ip()..instruction.next_ip(), rule)),
            }
        }
        let rows = runs.into_iter().filter_map(|(run, rule)| {
            program.count_row();
            Some(program.counted(run, outermost_at_zero(rule)?))
        });
        for (run, rule) in Vec::from_iter(rows) {
            self.replace(run, rule);
        }
    }
}

/// Returns a rule that acts as `rule`, but as the outermost frame if the return address is 0.
fn outermost_at_zero(rule: &Rule) -> Option<Rule> {
    let Rule::Frame(frame) = rule else { return None };
    let (&Cfa::Offset(base, offset), &RegisterRule::AtCfa(slot)) =
        (&frame.cfa, &frame.return_address)
    else {
        return None;
    };
    let return_address = [plus(Op::Register(base), offset.checked_add(slot)?), vec![Op::Load(8)]];
    Some(Rule::Frame(outermost_unless(return_address.concat(), frame.clone())))
}

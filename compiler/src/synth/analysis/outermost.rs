//! Marks the outermost frames that no CFI marks.

use std::ops::Range;

use super::discover::Discovery;
use super::instruction_set::InstructionSet;
use super::state::{Role, State};
use super::trace::TraceScope;
use super::trampolines::before_outermost;
use crate::rule::Rule;

impl<S: InstructionSet> Discovery<'_, S> {
    pub(super) fn claim_context_trampolines(&mut self, code: Range<u64>) {
        for start in S::context_trampolines(&self.program, code) {
            if let Some(rule) = before_outermost::<S>(&self.program, start)
                && self.claim_outermost(start)
            {
                self.replace(start - S::INSTRUCTION_ALIGNMENT..start, rule);
            }
        }
    }

    /// Marks the code from `entry` on as outermost, whatever its CFI says. Does nothing and returns
    /// `false` if that code can return.
    pub(super) fn claim_outermost(&mut self, entry: u64) -> bool {
        let scope = match self.program.rule_at(entry) {
            Some(Rule::Outermost) => return true,
            Some(_) => TraceScope::Within(self.program.function_at(entry)),
            None => TraceScope::Proved,
        };
        let state = State::unknown(Role::Outermost);
        let trace = self.tracer.trace(&self.program, entry, &state, &scope);
        let Some(trace) = trace.filter(|trace| !trace.returns) else {
            return false;
        };
        if let TraceScope::Within(function) = scope {
            self.replace(entry..function.end, Rule::Outermost);
        }
        self.accept(trace);
        true
    }
}

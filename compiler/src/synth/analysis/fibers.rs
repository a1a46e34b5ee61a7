//! Finds the roots of fibers: the code that a new stack starts in, or that its first function
//! returns to.
//!
//! A root is a few instructions that can't be a function, make a call, and never return. Nothing
//! calls it or jumps to it. Instead, the function that prepares the stack takes its address.

use std::ops::Range;

use foldhash::HashMap;

use super::discover::Discovery;
use super::flow::STACK_ALIGNMENT;
use super::instruction_set::{Flow, Instruction, InstructionSet};
use super::noreturn::CanReturn;
use super::padding::skip_nops;
use super::state::State;
use super::trampolines::before_outermost;
use crate::rule::Rule;
use crate::synth::program::Program;

const MAX_INSTRUCTIONS: usize = 24;
/// How far a root may be from the instruction that takes its address, to count as its label.
const MAX_LABEL_DISTANCE: u64 = 256;

#[derive(Default)]
pub struct RootCandidates {
    shaped_like_roots: Vec<Root>,
    /// Maps each address in a gap that a function with no CFI takes, to the instruction that takes
    /// it. Functions that might jump to the address themselves are left out.
    takers: HashMap<u64, u64>,
}

struct Root {
    code: Range<u64>,
    /// It calls through a register whose value only the maker of the stack can have set.
    calls_given_function: bool,
    /// It calls through any register, or passes such a value on.
    uses_given_value: bool,
}

impl RootCandidates {
    pub fn note_taken_address<S: InstructionSet>(
        &mut self,
        program: &Program,
        by: &S::Instruction,
    ) {
        if let Some(address) = S::taken_address(program, by)
            && program.gap_at(address).is_some()
        {
            self.takers.insert(address, by.ip());
        }
    }
}

impl<S: InstructionSet> Discovery<'_, S> {
    /// Remembers code that couldn't be shown to be a function, if it has the shape of a root.
    pub(super) fn consider_as_root(&mut self, start: u64) {
        let root = self.root_at(start);
        self.roots.shaped_like_roots.extend(root);
    }

    fn root_at(&mut self, start: u64) -> Option<Root> {
        let program = &self.program;
        let limit = program.next_covered(start).min(program.between_boundaries(start).end);
        let mut root =
            Root { code: start..start, calls_given_function: false, uses_given_value: false };
        let (mut state, mut has_called) = (State::<S>::entry(), false);
        for instruction in S::instructions(program, start).take(MAX_INSTRUCTIONS) {
            root.code.end = instruction.next_ip();
            let is_last = match (instruction.flow(), instruction.target()) {
                _ if instruction.is_implausible() || root.code.end > limit => return None,
                (Flow::Next, None) => false,
                (Flow::Call, target) => {
                    let is_indirect =
                        target.is_none() && S::pointer_slot(program, &instruction).is_none();
                    root.calls_given_function |=
                        S::call_target(&state, &instruction).is_callers::<S>();
                    let passes_given = state.get(S::FIRST_ARGUMENT).is_callers::<S>();
                    root.uses_given_value |= is_indirect || passes_given;
                    let has_prologue = state.keeps_return_address()
                        && state.height().is_some_and(|height| height % STACK_ALIGNMENT == 0);
                    if !has_called && has_prologue && !root.calls_given_function && !passes_given {
                        return None;
                    }
                    has_called = true;
                    let next = skip_nops::<S>(program, root.code.end);
                    self.tracer.callees.returns::<S>(program, &instruction) == CanReturn::Never
                        || (next >= limit
                            && (program.rule_at(next).is_none() || self.starts_function(next)))
                }
                (Flow::Trap, _) => true,
                (Flow::Jump, Some(to)) if root.code.contains(&to) => true,
                (Flow::Jump, Some(to)) if root.calls_given_function && self.starts_function(to) => {
                    true
                }
                _ => return None,
            };
            if is_last {
                return has_called.then_some(root);
            }
            S::step(&mut self.tracer.interpreter, &mut state, &instruction);
        }
        None
    }

    /// Marks the roots as outermost. `searchable` is the code that may be searched for references,
    /// and `symbols` is sorted.
    pub(super) fn claim_fiber_roots(&mut self, searchable: &[Range<u64>], symbols: &[u64]) {
        self.claim_first_functions(searchable);
        let RootCandidates { shaped_like_roots: mut roots, takers } =
            std::mem::take(&mut self.roots);
        let program = &self.program;
        let is_label = |start: u64| {
            takers.get(&start).is_some_and(|&taker| {
                start.wrapping_sub(taker) <= MAX_LABEL_DISTANCE
                    && program.between_boundaries(taker).contains(&start)
            })
        };
        roots.retain(|root| {
            program.next_covered(root.code.start) >= root.code.end
                && !program.is_called(root.code.start)
                && (root.uses_given_value || is_label(root.code.start))
        });
        if roots.is_empty() {
            return;
        }
        roots.sort_by_key(|root| root.code.start);
        let starts: Vec<u64> = roots.iter().map(|root| root.code.start).collect();
        let mut taken = S::taken_by_described_code(program, searchable, &starts);
        taken.sort_unstable();
        let branches = S::references(program, searchable, &starts);
        roots.retain(|&Root { code: Range { start, .. }, calls_given_function, .. }| {
            let is_named = calls_given_function && symbols.binary_search(&start).is_ok();
            let is_given = takers.contains_key(&start)
                || taken.binary_search(&start).is_ok()
                || (is_named && !searchable.is_empty());
            is_given && !branches.called.contains(&start) && !branches.jumped_to.contains(&start)
        });
        let outermost = self.program.rules.intern(Rule::Outermost);
        for root in roots {
            self.claim_before_root(root.code.start);
            self.program.claim(root.code, outermost);
        }
    }

    /// Gives a rule to the address before a root, where a walker looks up a return address. It is
    /// left alone if it may be part of a function that goes on from there.
    fn claim_before_root(&mut self, start: u64) {
        let Some(before) = start.checked_sub(S::INSTRUCTION_ALIGNMENT) else { return };
        let last = S::instructions(&self.program, before).next().filter(|i| i.next_ip() == start);
        let is_free = match (self.program.rule_at(before), last) {
            (Some(Rule::Frame(_)), Some(last)) => last.flow() == Flow::Return,
            (None, Some(last)) => {
                last.is_nop() || matches!(last.flow(), Flow::IndirectJump | Flow::Trap)
            }
            (None, None) => true,
            _ => false,
        };
        if let Some(rule) = before_outermost::<S>(&self.program, start).filter(|_| is_free) {
            self.program.count_rule(&rule);
            self.replace(before..start, rule);
        }
    }
}

//! Executes one basic block of a trace: it follows control flow, and checks that against the
//! assumed state.

use super::instruction_set::{Flow, Instruction, InstructionSet};
use super::layout::evaluate_cfa;
use super::noreturn::CanReturn;
use super::padding::{FUNCTION_ALIGNMENT, skip_nops};
use super::state::{Role, State};
use super::trace::{Attempt, CallEdge, Contradiction, TraceScope};
use super::value::{Base, Value};
use crate::rule::Rule;

pub const STACK_ALIGNMENT: i32 = 16;
/// The most bytes before a thunk's retpoline: a landing pad, and a load from the GOT.
const MAX_THUNK_PREFIX: u64 = 11;
/// The most bytes from a retpoline's label to the end of its `ret`.
const MAX_RETPOLINE_TAIL: u64 = 8;

type Consistency = Result<(), Contradiction>;

impl<S: InstructionSet> Attempt<'_, S> {
    /// Executes the block at `start`. Returns the address after its last instruction.
    pub fn run_block(
        &mut self,
        start: u64,
        mut state: State<S>,
        via: Option<CallEdge>,
    ) -> Result<u64, Contradiction> {
        let limit = self.limit(start);
        let mut next_block = self.block_after(start);
        for instruction in S::instructions(self.program, start) {
            let next = instruction.next_ip();
            let flow = instruction.flow();
            let has_left_frame = state.height().is_some_and(|height| height < 0);
            self.require(!instruction.is_implausible() && !has_left_frame, via)?;
            self.require(S::is_expected(&state, &instruction), via)?;
            let overlaps = next_block < next && !instruction.has_optional_prefix();
            self.require(!overlaps && next <= limit, via)?;

            self.trace.breaks_convention |=
                instruction.address_base().is_some_and(|base| state.get(base).is_callers::<S>());
            if flow == Flow::Call {
                match instruction.target().filter(|_| S::calls_label(self.program, &instruction)) {
                    Some(label) => {
                        self.called_labels.insert(label, instruction.ip());
                        state.call_label();
                        self.jump(label, &state, via)?;
                    }
                    None => self.call(&instruction, state, via)?,
                }
                return Ok(next);
            }
            if let Some(target) = instruction.target() {
                let mut taken = state.clone();
                S::take_branch(&mut self.tracer.interpreter, &mut taken, &instruction);
                let is_new = !self.trace.blocks.contains_key(&target);
                self.jump(target, &taken, via)?;
                if is_new && (start..next).contains(&target) {
                    self.rerun(start);
                    return Ok(next);
                }
                next_block = self.block_after(instruction.ip());
            } else if flow == Flow::IndirectJump {
                let block_count = self.trace.blocks.len();
                self.jump_indirectly(&instruction, &state, via)?;
                if self.trace.blocks.len() > block_count && self.block_after(start) < next {
                    self.rerun(start);
                }
            } else if flow == Flow::Return {
                match self.called_labels.get(&start).filter(|_| next - start <= MAX_RETPOLINE_TAIL)
                {
                    Some(&call) if is_retpoline_jump(&state) => {
                        self.leave_retpoline(call, &instruction, &state);
                    }
                    _ => self.ret(&state, via)?,
                }
            }
            self.trace.has_open_exit |= flow == Flow::Trap;
            let is_final =
                instruction.is_system_call() && state.is_system_call(&S::FINAL_SYSTEM_CALLS);
            if is_final || flow != Flow::Next {
                return Ok(next);
            }
            S::step(&mut self.tracer.interpreter, &mut state, &instruction);
            if next_block < next {
                next_block = self.block_after(instruction.ip() + 1);
            }
            if next == next_block || next >= limit {
                self.jump(next, &state, via)?;
                return Ok(next);
            }
        }
        Err(Contradiction(via))
    }

    fn require(&self, holds: bool, via: Option<CallEdge>) -> Consistency {
        match holds || matches!(self.scope, TraceScope::Within(_)) {
            true => Ok(()),
            false => Err(Contradiction(via)),
        }
    }

    fn block_after(&self, address: u64) -> u64 {
        let mut later = self.trace.blocks.range(address.saturating_add(1)..);
        later.next().map_or(u64::MAX, |(&start, _)| start)
    }

    /// Returns the first address at or after `address` that is outside the scope.
    fn limit(&self, address: u64) -> u64 {
        match self.scope {
            TraceScope::Proved | TraceScope::Candidate => self.program.next_covered(address),
            TraceScope::Audit => self.program.between_boundaries(address).end,
            TraceScope::Within(function) if function.contains(&address) => function.end,
            TraceScope::Within(_) => address,
        }
    }

    fn jump(&mut self, target: u64, state: &State<S>, via: Option<CallEdge>) -> Consistency {
        if self.limit(target) == target {
            return self.leave_scope(target, state, via);
        }
        let is_elsewhere = target != self.entry && !matches!(self.scope, TraceScope::Within(_));
        if is_elsewhere && self.program.is_boundary(target) {
            let is_called = self.program.is_called(target);
            if state.role == Role::Outermost {
                return Ok(());
            } else if state.is_like_entry() && (is_called || *self.scope == TraceScope::Audit) {
                self.note_exit(state);
                self.trace.callees.push(target);
                self.trace.is_confirmed = true;
                return Ok(());
            }
            self.require(!is_called, via)?;
        }
        self.merge(target, state, via)
    }

    /// Handles a jump out of the scope. Any existing rule at `target` must agree with `state`.
    fn leave_scope(&mut self, target: u64, state: &State<S>, via: Option<CallEdge>) -> Consistency {
        self.note_exit(state);
        if let Some(Rule::Frame(frame)) = self.program.rule_at(target)
            && let Value::Stack(Base::Cfa, error) = evaluate_cfa(&frame.cfa, state, target)
        {
            // Code that loads the link register from an unknown place is the middle of a function,
            // so it confirms nothing.
            let has_caller = S::LINK.is_none_or(|link| {
                state.get(link) == Value::Entry(S::PC) || state.keeps_return_address()
            });
            self.trace.is_confirmed |= error == 0 && has_caller;
            return self.require(error == 0, via);
        }
        self.trace.has_open_exit = true;
        Ok(())
    }

    fn jump_indirectly(
        &mut self,
        jump: &S::Instruction,
        state: &State<S>,
        via: Option<CallEdge>,
    ) -> Consistency {
        if state.role == Role::Outermost {
            return Ok(());
        }
        if let Some(slot) = S::pointer_slot(self.program, jump) {
            self.note_exit(state);
            let expected = S::ENTRY_HEIGHT + S::pushed_by_plt(self.program, jump, slot);
            self.trace.is_confirmed |= state.height() == Some(expected);
            return self.require(state.height().is_none_or(|height| height == expected), via);
        }
        let targets = match S::jump_target(state, jump).as_table() {
            Value::Const(target) => vec![target],
            Value::Element(element) => {
                let nearby_code = &mut self.tracer.nearby_code;
                nearby_code.targets::<S>(self.program, self.entry, jump.ip(), element)
            }
            _ => Vec::new(),
        };
        if targets.is_empty() {
            self.note_exit(state);
            self.trace.has_open_exit = true;
            self.trace.open_jumps.insert(jump.ip());
        }
        targets.into_iter().try_for_each(|target| self.jump(target, state, via))
    }

    /// Notes what the state at an exit from the code says about its calling convention.
    fn note_exit(&mut self, state: &State<S>) {
        let mut saved = S::CALLEE_SAVED.iter().copied();
        if state.is_like_entry() {
            self.trace.breaks_convention |= saved.any(|r| state.get(r) != Value::Entry(r));
        } else if state.height().is_none() && !state.has_frame_pointer() {
            self.trace.switches_context |= state.role == Role::Callee
                && saved.clone().all(|register| state.get(register) == Value::Unknown);
            self.trace.serves_caller |=
                state.keeps_return_address() && saved.all(|register| state.has_saved(register));
        }
    }

    /// Handles the `ret` with which a retpoline jumps to its target. `call` is its first instruction.
    fn leave_retpoline(&mut self, call: u64, ret: &S::Instruction, state: &State<S>) {
        let is_thunk = call.wrapping_sub(self.entry) <= MAX_THUNK_PREFIX;
        let is_tail_call = state.height() == Some(2 * S::ENTRY_HEIGHT);
        self.trace.is_confirmed |= is_thunk && is_tail_call && state.keeps_return_address();
        self.trace.has_open_exit = true;
        self.trace.open_jumps.insert(ret.ip());
    }

    fn ret(&mut self, state: &State<S>, via: Option<CallEdge>) -> Consistency {
        self.note_exit(state);
        self.trace.serves_caller |= state.is_like_entry();
        self.trace.is_confirmed |= state.is_like_entry();
        self.trace.returns = true;
        let holds = match state.height() {
            Some(height) => height == S::ENTRY_HEIGHT,
            // A context switch may return on another stack.
            None => via.is_none() && state.role == Role::Callee,
        };
        self.require(holds, via)
    }

    fn call(
        &mut self,
        call: &S::Instruction,
        mut state: State<S>,
        via: Option<CallEdge>,
    ) -> Consistency {
        let returns = match self.scope {
            TraceScope::Within(_) => CanReturn::Yes,
            _ => self.tracer.callees.returns::<S>(self.program, call),
        };
        // A function saves its return address before it makes a call. If it hasn't, the candidate
        // is the middle of a function.
        let loses_caller = S::LINK.is_some() && !state.keeps_return_address();
        self.require(!loses_caller || *self.scope != TraceScope::Candidate, via)?;
        let is_aligned = state.height().map(|height| height % STACK_ALIGNMENT == 0);
        if is_aligned == Some(false) {
            // Compilers skip stack alignment for some local callees, but then they do so throughout
            // a function.
            let was_aligned = via.is_some_and(|edge| edge.is_aligned == Some(true));
            let is_doubtful = was_aligned || *self.scope == TraceScope::Candidate;
            self.require(!is_doubtful || (returns == CanReturn::Yes && !was_aligned), via)?;
        }
        self.trace.has_aligned_call |= is_aligned == Some(true) && state.keeps_return_address();
        self.trace.has_open_exit = true;
        self.trace.breaks_convention |= S::call_target(&state, call).is_callers::<S>();

        let target = skip_nops::<S>(self.program, call.next_ip());
        // The next instruction can't be both the callee and the place that it returns to.
        let is_callee_next = call.target() == Some(call.next_ip());
        self.trace.callees.extend(call.target());
        let is_last = match self.scope {
            TraceScope::Within(_) => self.limit(target) == target,
            _ => target >= self.limit(call.ip()) || self.program.is_boundary(target),
        };
        if is_last
            || is_callee_next
            || returns == CanReturn::Never
            || self.cut_calls.contains(&call.ip())
        {
            return Ok(());
        }
        state.spared = self.tracer.spared.find(self.program, &state, call);
        S::step(&mut self.tracer.interpreter, &mut state, call);
        if *self.scope == TraceScope::Audit && self.cfi_shows_noreturn(call, target, &state) {
            return Ok(());
        }
        let edge = CallEdge {
            call: call.ip(),
            is_aligned,
            // Unoptimized code has single no-ops after calls, which aren't padding.
            is_padded: target - call.next_ip() > S::INSTRUCTION_ALIGNMENT
                && target.is_multiple_of(FUNCTION_ALIGNMENT),
        };
        self.call_edges.insert(target, (edge, state));
        Ok(())
    }

    /// Returns whether the CFI changes the CFA between a call and the next instruction, which means
    /// that the call doesn't return.
    fn cfi_shows_noreturn(&self, call: &S::Instruction, next: u64, state: &State<S>) -> bool {
        let [at_call, after] = [call.ip(), next].map(|pc| match self.program.rule_at(pc) {
            Some(Rule::Frame(frame)) => Some(evaluate_cfa(&frame.cfa, state, pc)),
            _ => None,
        });
        at_call != after
    }
}

/// Returns whether a `ret` after a call to a label goes somewhere other than to the caller.
fn is_retpoline_jump<S: InstructionSet>(state: &State<S>) -> bool {
    S::LINK.map_or_else(|| state.load(state.get(S::SP)), |link| state.get(link))
        != Value::Entry(S::PC)
}

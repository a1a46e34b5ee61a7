//! Follows control from a function's entry to every instruction that runs in the same call.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::extents::{Extent, Extents, Language};
use super::sweep::FunctionSweep;
use super::{Exits, TailCall, TailCallee};
use crate::cfi::exceptions::landing_pads;
use crate::synth::analysis::instruction_set::{Flow, Instruction, InstructionSet};
use crate::synth::analysis::noreturn::{Callees, CanReturn};
use crate::synth::analysis::padding::skip_nops;
use crate::synth::analysis::state::{Role, State};
use crate::synth::analysis::value::Value;

use crate::synth::program::Program;

const MAX_BLOCKS: usize = 1 << 17;
/// The most instructions in a PLT stub, up to its jump.
const MAX_STUB_INSTRUCTIONS: usize = 6;

pub struct Body<S: InstructionSet> {
    pub exits: Exits,
    pub instructions: BTreeMap<u64, S::Instruction>,
    /// The control-flow edges between the function's instructions.
    pub edges: BTreeSet<(u64, u64)>,
    /// The addresses that no edge leads to: exception handlers, and cases whose jump table wasn't
    /// found.
    pub side_entries: Vec<u64>,
}

/// Explores functions, and caches what all those of one file share.
pub struct Explorer<'a, S: InstructionSet> {
    pub(super) program: &'a Program<'a>,
    pub(super) extents: &'a Extents,
    interpreter: S::Interpreter,
    callees: Callees,
    sweeps: HashMap<u64, Rc<FunctionSweep>>,
}

/// The search of one function.
struct BodySearch<'e, 'a, S: InstructionSet> {
    explorer: &'e mut Explorer<'a, S>,
    entry: u64,
    body: Body<S>,
    /// The state at each branch target.
    states: BTreeMap<u64, State<S>>,
    pending: BTreeSet<u64>,
    /// The return sites of calls, which are followed last. If the callee doesn't return, the state
    /// there is wrong and would hide jump tables.
    after_calls: BTreeMap<u64, State<S>>,
    /// The starts of the extents in which the function has code. `new_parts` has those whose
    /// exception handlers are yet to be added.
    parts: HashSet<u64>,
    new_parts: Vec<Extent>,
    /// What is known of each indirect jump. A result from one path is kept even if a later path
    /// knows less.
    jumps: BTreeMap<u64, Jump>,
    /// The targets that have been read, keyed by the jump, the table's address and its bound.
    tables: HashMap<(u64, u64, Option<u16>), Rc<[u64]>>,
    returns: BTreeSet<u64>,
    tail_calls: BTreeSet<TailCall>,
}

/// What is known of an indirect jump, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Jump {
    Unknown,
    /// The frame is still live, so the jump stays within the function.
    Local,
    /// The jump may leave the function, but all of its possible cases have been explored.
    Searched,
    Resolved,
}

impl<'a, S: InstructionSet> Explorer<'a, S> {
    pub fn new(program: &'a Program<'a>, extents: &'a Extents) -> Self {
        let (interpreter, callees, sweeps) = Default::default();
        Self { program, extents, interpreter, callees, sweeps }
    }

    pub fn body(&mut self, entry: u64) -> Body<S> {
        let language = self.extents.around(entry).map_or(Language::C, |extent| extent.language);
        self.sweeps.clear();
        let (instructions, edges, side_entries) = Default::default();
        let exits = Exits { language, ..Exits::default() };
        let (states, pending, after_calls, parts, new_parts, jumps, tables, returns, tail_calls) =
            Default::default();
        let mut search = BodySearch {
            explorer: self,
            entry,
            body: Body { exits, instructions, edges, side_entries },
            states,
            pending,
            after_calls,
            parts,
            new_parts,
            jumps,
            tables,
            returns,
            tail_calls,
        };
        search.merge(entry, &State::entry());
        search.run();
        search.finish()
    }

    pub(super) fn sweep(&mut self, function: Extent) -> Rc<FunctionSweep> {
        let sweep = || Rc::new(FunctionSweep::of::<S>(self.program, function));
        self.sweeps.entry(function.start).or_insert_with(sweep).clone()
    }

    /// If a PLT stub is at `address`, returns the GOT slot that it jumps through.
    fn stub_slot(&self, address: u64) -> Option<u64> {
        let sections = self.program.image.sections();
        let mut stubs = [".plt", ".plt.sec", ".plt.got", ".iplt"].into_iter();
        let holds = |name| {
            self.program.image.section(name).is_some_and(|plt| plt.addresses().contains(&address))
        };
        if !sections.is_empty() && !stubs.any(holds) {
            return None;
        }
        let mut code = S::instructions(self.program, address).take(MAX_STUB_INSTRUCTIONS);
        let last = code.find(|i| i.flow() != Flow::Next || i.target().is_some())?;
        S::pointer_slot(self.program, &last).filter(|_| last.flow() == Flow::IndirectJump)
    }
}

impl<S: InstructionSet> BodySearch<'_, '_, S> {
    /// Explores the function, following the most certain edges first.
    fn run(&mut self) {
        while self.explorer.program.spend(1) {
            if let Some(start) = self.pending.pop_first() {
                self.run_block(start);
            } else if let Some((start, state)) = self.after_calls.pop_first() {
                self.merge(start, &state);
            } else if let Some(part) = self.new_parts.pop() {
                self.add_handlers(part);
            } else if let Some((&jump, _)) = self.jumps.iter().find(|(_, j)| **j < Jump::Searched) {
                self.add_cases(jump);
            } else {
                return;
            }
        }
        self.body.exits.has_unknown_exit = true;
    }

    fn finish(mut self) -> Body<S> {
        let instructions = &self.body.instructions;
        // Code may jump into the middle of an instruction, where a breakpoint would corrupt it.
        let is_clear = |address: u64| {
            let before = instructions.range(address.saturating_sub(16)..address);
            instructions.contains_key(&address)
                && before.into_iter().all(|(_, i)| i.next_ip() <= address)
        };
        let exits = &mut self.body.exits;
        exits.returns = self.returns.iter().copied().filter(|&at| is_clear(at)).collect();
        let calls = self.tail_calls.iter().filter(|call| is_clear(call.address));
        exits.tail_calls = calls
            .map(|call| TailCall { otherwise: call.otherwise.filter(|&at| is_clear(at)), ..*call })
            .collect();
        exits.has_unknown_exit |= exits.returns.len() < self.returns.len()
            || exits.tail_calls.len() < self.tail_calls.len()
            || self.jumps.values().any(|&jump| jump != Jump::Resolved);
        self.body
    }

    fn merge(&mut self, start: u64, state: &State<S>) {
        let is_full = self.states.len() == MAX_BLOCKS;
        let has_changed = match self.states.get_mut(&start) {
            Some(known) => known.join(state),
            None if is_full || !self.explorer.program.spend(8) => {
                self.body.exits.has_unknown_exit = true;
                false
            }
            None => self.states.insert(start, state.clone()).is_none(),
        };
        if has_changed {
            self.pending.insert(start);
        }
    }

    fn run_block(&mut self, start: u64) {
        let (program, mut state) = (self.explorer.program, self.states[&start].clone());
        let part = self.explorer.extents.around(start);
        self.new_parts.extend(part.filter(|part| self.parts.insert(part.start)));
        for instruction in S::instructions(program, start).take_while(|i| !i.is_implausible()) {
            let (address, next, flow) =
                (instruction.ip(), instruction.next_ip(), instruction.flow());
            self.body.instructions.insert(address, instruction);
            match (flow, instruction.target()) {
                (Flow::Call, _) => return self.call(&instruction, state),
                (Flow::IndirectJump, _) => return self.jump_indirectly(&instruction, &state),
                // At any other height, a `ret` is data after a call that never returns, or a
                // disguised jump.
                (Flow::Return, _) if may_have_no_frame(&state) => _ = self.returns.insert(address),
                (_, Some(target)) => {
                    let mut taken = state.clone();
                    S::take_branch(&mut self.explorer.interpreter, &mut taken, &instruction);
                    self.jump(&instruction, target, &taken);
                }
                _ => {}
            }
            let is_final =
                instruction.is_system_call() && state.is_system_call(&S::FINAL_SYSTEM_CALLS);
            if flow != Flow::Next || is_final {
                return;
            }
            S::step(&mut self.explorer.interpreter, &mut state, &instruction);
            if part.is_some_and(|part| next == part.end) && !self.runs_on(&instruction) {
                return;
            }
            self.body.edges.insert((address, next));
            if self.states.contains_key(&next) || self.explorer.extents.is_start(next) {
                return self.merge(next, &state);
            }
        }
        self.body.exits.has_unknown_exit = true;
    }

    /// Returns whether execution continues past the last instruction of a function. Assembly may
    /// fall into the next function, and glibc ends the FDE of `clone` before its system call.
    fn runs_on(&self, last: &S::Instruction) -> bool {
        let program = self.explorer.program;
        self.explorer.extents.is_start(skip_nops::<S>(program, last.next_ip()))
            || S::instructions(program, last.next_ip()).next().is_some_and(|i| i.is_system_call())
    }

    fn jump(&mut self, jump: &S::Instruction, target: u64, state: &State<S>) {
        let is_start = target == self.entry || self.explorer.extents.is_start(target);
        let callee = match self.explorer.stub_slot(target) {
            Some(slot) => Some(TailCallee::Slot(slot)),
            None => (is_start && may_have_no_frame(state)).then_some(TailCallee::Direct(target)),
        };
        let (address, otherwise) = (jump.ip(), jump.falls_through().then(|| jump.next_ip()));
        self.tail_calls.extend(callee.map(|callee| TailCall { address, otherwise, callee }));
        // A cold part also has a start address. It differs from a function only in being entered
        // with a live frame.
        if callee.is_none()
            || callee == Some(TailCallee::Direct(target)) && state.height().is_none()
        {
            self.body.edges.insert((address, target));
            self.merge(target, state);
        }
    }

    fn jump_indirectly(&mut self, jump: &S::Instruction, state: &State<S>) {
        let (address, extents) = (jump.ip(), self.explorer.extents);
        let has_frame =
            !may_have_no_frame(state) || state.height().is_none() && state.has_frame_pointer();
        let mut found = if has_frame { Jump::Local } else { Jump::Unknown };
        if let Some(slot) = S::pointer_slot(self.explorer.program, jump) {
            let callee = TailCallee::Slot(slot);
            self.tail_calls.insert(TailCall { address, otherwise: None, callee });
            found = Jump::Resolved;
        } else if let Value::Element(table) = S::jump_target(state, jump) {
            let is_own =
                |at| extents.around(at).is_some_and(|part| self.parts.contains(&part.start));
            let read = || self.explorer.table_targets(address, table, is_own).into();
            let key = (address, table.array, table.last_index);
            let targets = self.tables.entry(key).or_insert_with(read).clone();
            if !targets.is_empty() && self.explorer.program.spend(targets.len() as u64) {
                targets.iter().for_each(|&target| self.jump(jump, target, state));
                found = Jump::Resolved;
            }
        }
        let known = self.jumps.entry(address).or_insert(found);
        *known = found.max(*known);
    }

    fn call(&mut self, call: &S::Instruction, mut state: State<S>) {
        let (program, extents) = (self.explorer.program, self.explorer.extents);
        let (part, next) = (extents.around(call.ip()), call.next_ip());
        let after_padding = skip_nops::<S>(program, next);
        let is_last = part.is_some_and(|part| !part.contains(after_padding));
        if is_last || extents.is_start(after_padding) {
            return;
        }
        let is_inside = |target: u64| part.is_some_and(|part| part.contains(target));
        if let Some(target) = call.target().filter(|&to| is_inside(to) && !extents.is_start(to))
            && self.drops_return_address(target)
        {
            // The call only pushes an address, most often that of data which follows it.
            state.set(S::SP, state.get(S::SP).plus((-S::ENTRY_HEIGHT).into()));
            return self.jump(call, target, &state);
        }
        let returns = self.explorer.callees.returns::<S>(program, call);
        let sweep =
            part.filter(|_| returns != CanReturn::Yes).map(|part| self.explorer.sweep(part));
        let is_all_code = sweep.as_ref().is_some_and(|sweep| sweep.is_all_code);
        let goes_on = match returns {
            CanReturn::Yes => true,
            _ if part.is_some_and(|part| part.language == Language::Go) => self.is_plausible(next),
            CanReturn::Perhaps => {
                is_all_code
                    || !sweep.is_some_and(|sweep| {
                        (next..=after_padding).any(|at| sweep.mentioned.contains(&at))
                    }) && self.is_plausible(next)
            }
            // The callee may still return through an exception handler, which the search for its
            // `ret` doesn't see.
            CanReturn::Never => {
                let is_local =
                    call.target().is_some_and(|to| self.explorer.stub_slot(to).is_none());
                is_all_code && is_local && extents.has_handlers
            }
        };
        if goes_on {
            S::step(&mut self.explorer.interpreter, &mut state, call);
            self.body.edges.insert((call.ip(), next));
            self.after_calls.insert(next, state);
        }
    }

    /// Whether the code at `address`, if it is called, takes its return address off the stack.
    fn drops_return_address(&mut self, address: u64) -> bool {
        let mut state = State::<S>::entry();
        let code = S::instructions(self.explorer.program, address);
        code.take_while(|i| i.flow() == Flow::Next).any(|instruction| {
            S::step(&mut self.explorer.interpreter, &mut state, &instruction);
            state.height().is_some_and(|height| height < S::ENTRY_HEIGHT)
        })
    }

    /// Returns whether the bytes at `start` look like code, up to the first call, jump or return.
    fn is_plausible(&self, start: u64) -> bool {
        let (program, extents) = (self.explorer.program, self.explorer.extents);
        let end = extents.around(start).map_or(u64::MAX, |part| part.end);
        S::instructions(program, start)
            .take_while(|i| !i.is_implausible() && i.next_ip() <= end)
            .take_while(|i| i.target().is_none_or(|target| !program.memory.code(target).is_empty()))
            .any(|i| i.flow() != Flow::Next)
    }

    /// Adds the addresses at which the function resumes after an exception or a Go panic.
    fn add_handlers(&mut self, part: Extent) {
        let (program, extents) = (self.explorer.program, self.explorer.extents);
        let pads = part.lsda.and_then(|lsda| landing_pads(program.image, part.start, lsda));
        let mut handlers = pads.unwrap_or_default();
        program.spend(handlers.len() as u64);
        handlers.retain(|&pad| {
            extents.around(pad).is_some_and(|part| self.explorer.sweep(part).starts.contains(&pad))
        });
        if part.language == Language::Go {
            let sweep = self.explorer.sweep(part);
            let calls = sweep.calls.iter().filter(|(_, to)| Some(*to) == extents.go_defer_return);
            handlers.extend(calls.map(|&(address, _)| address));
        }
        self.enter_at(handlers);
    }

    /// Handles a jump whose table wasn't found. If the function contains no data, any unreached
    /// code is assumed to be a case.
    fn add_cases(&mut self, jump: u64) {
        let sweep = self.explorer.extents.around(jump).map(|part| self.explorer.sweep(part));
        let sweep = sweep.filter(|sweep| sweep.is_all_code);
        let is_local = self.jumps[&jump] == Jump::Local && sweep.is_some();
        self.jumps.insert(jump, if is_local { Jump::Resolved } else { Jump::Searched });
        self.explorer.program.spend(self.jumps.len() as u64);
        self.enter_at(sweep.map_or(Vec::new(), |sweep| sweep.after_jumps.clone()));
    }

    fn enter_at(&mut self, addresses: Vec<u64>) {
        self.explorer.program.spend(addresses.len() as u64);
        for address in addresses {
            if !self.body.instructions.contains_key(&address) {
                self.body.side_entries.push(address);
            }
            // Merge even if the address was reached before: that may have been with a wrong state,
            // after a call that doesn't return.
            self.merge(address, &State::unknown(Role::Callee));
        }
    }
}

/// Whether the stack pointer may be where it was at the function's entry.
fn may_have_no_frame<S: InstructionSet>(state: &State<S>) -> bool {
    state.height().is_none_or(|height| height == S::ENTRY_HEIGHT)
}

//! Tells whether a call returns.
//!
//! Compilers put unrelated code, at another stack height, right after a call that doesn't.

use foldhash::{HashMap, HashSet};

use super::instruction_set::{Flow, Instruction, InstructionSet};
use super::padding::skip_nops;
use crate::synth::program::Program;

const MAX_CALL_DEPTH: usize = 6;
const MAX_INSTRUCTIONS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CanReturn {
    Never,
    Perhaps,
    /// A `ret` can be reached.
    Yes,
}

#[derive(Default)]
pub struct Callees {
    answers: HashMap<u64, CanReturn>,
    depth: usize,
}

impl Callees {
    /// Returns callees that are never looked into, for code whose CFI shows which calls return.
    pub fn unread() -> Self {
        Self { depth: MAX_CALL_DEPTH, ..Self::default() }
    }

    /// Returns whether the target of a call or tail call can return.
    pub fn returns<S: InstructionSet>(
        &mut self,
        program: &Program,
        call: &S::Instruction,
    ) -> CanReturn {
        if self.depth == MAX_CALL_DEPTH && self.answers.is_empty() {
            return CanReturn::Perhaps;
        }
        let Some(target) = call.target() else {
            let import = S::pointer_slot(program, call).and_then(|slot| program.import(slot));
            return match import {
                Some(name) if never_returns(&name) => CanReturn::Never,
                _ => CanReturn::Perhaps,
            };
        };
        if let Some(&answer) = self.answers.get(&target) {
            return answer;
        }
        if self.depth == MAX_CALL_DEPTH {
            return CanReturn::Perhaps;
        }
        self.answers.insert(target, CanReturn::Perhaps);
        self.depth += 1;
        let answer = self.search::<S>(program, target);
        self.depth -= 1;
        self.answers.insert(target, answer);
        answer
    }

    fn search<S: InstructionSet>(&mut self, program: &Program, entry: u64) -> CanReturn {
        let mut answer = CanReturn::Never;
        let mut seen = HashSet::default();
        // Follow paths without calls first, since they are cheaper and more certain.
        let (mut pending, mut after_calls) = (vec![entry], Vec::<S::Instruction>::new());
        loop {
            let start = match (pending.pop(), after_calls.last().copied()) {
                (Some(start), _) => start,
                (None, Some(call)) => {
                    after_calls.pop();
                    let next = skip_nops::<S>(program, call.next_ip());
                    if program.is_boundary(next)
                        || self.returns::<S>(program, &call) == CanReturn::Never
                    {
                        continue;
                    }
                    next
                }
                (None, None) => return answer,
            };
            if program.memory.code(start).is_empty() {
                answer = CanReturn::Perhaps;
            }
            for instruction in S::instructions(program, start) {
                if seen.len() > MAX_INSTRUCTIONS {
                    return CanReturn::Perhaps;
                }
                if !seen.insert(instruction.ip()) {
                    break;
                }
                if instruction.flow() == Flow::Call {
                    if S::calls_label(program, &instruction) {
                        answer = answer.max(CanReturn::Perhaps);
                        break;
                    }
                    after_calls.push(instruction);
                    break;
                }
                match instruction.flow() {
                    Flow::Return => return CanReturn::Yes,
                    Flow::IndirectJump => {
                        answer = answer.max(self.returns::<S>(program, &instruction));
                    }
                    _ => pending.extend(instruction.target()),
                }
                if !instruction.falls_through() {
                    break;
                }
            }
        }
    }
}

/// Returns whether an import is one that the C or C++ runtime declares `noreturn`.
fn never_returns(name: &[u8]) -> bool {
    const NAMES: &str = "abort exit _exit _Exit quick_exit thrd_exit pthread_exit err errx verr \
        verrx longjmp _longjmp siglongjmp __longjmp_chk __assert __assert_fail \
        __assert_perror_fail __stack_chk_fail __chk_fail __fortify_fail __libc_start_main \
        _Unwind_Resume __cxa_throw __cxa_rethrow __cxa_bad_cast __cxa_bad_typeid \
        __cxa_call_unexpected __cxa_throw_bad_array_new_length _ZSt9terminatev";
    let is_throw_helper = || name.windows(8).any(|part| part == b"__throw_");
    NAMES.split(' ').any(|known| known.as_bytes() == name)
        || (name.starts_with(b"_ZSt") && is_throw_helper())
}

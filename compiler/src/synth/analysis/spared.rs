//! Tells whether a call leaves a scratch register alone.
//!
//! Assembly that realigns its stack may keep the old stack pointer in a scratch register while it
//! calls its own subroutines, as that of x264, FFmpeg and dav1d does.

use foldhash::{HashMap, HashSet};

use super::instruction_set::{Flow, Instruction, InstructionSet};
use super::layout::FrameLayout;
use super::state::{Role, State};
use super::value::{Base, Value};
use crate::rule::Register;
use crate::synth::program::Program;

/// The most instructions that are read for one callee, along with all that it calls.
const MAX_INSTRUCTIONS: usize = 16 << 10;

#[derive(Default)]
pub struct SparedRegisters {
    answers: HashMap<(u64, Register), bool>,
}

impl SparedRegisters {
    /// Returns the scratch register that holds the only way to the CFA, if `call` doesn't change it.
    pub fn find<S: InstructionSet>(
        &mut self,
        program: &Program,
        state: &State<S>,
        call: &S::Instruction,
    ) -> Option<Register> {
        let callee = call.target().filter(|_| state.height().is_none())?;
        if state.has_frame_pointer() || FrameLayout::of(&state.during(call)).is_some() {
            return None;
        }
        let mut scratch = S::SCRATCH.iter().copied();
        scratch.find(|&register| {
            let search = || is_never_written::<S>(program, callee, register);
            matches!(state.get(register), Value::Stack(Base::Cfa, _))
                && *self.answers.entry((callee, register)).or_insert_with(search)
        })
    }
}

/// Returns whether all the code that `entry` reaches is known, and none of it writes `register`.
fn is_never_written<S: InstructionSet>(program: &Program, entry: u64, register: Register) -> bool {
    const MARK: Value = Value::Stack(Base::Cfa, 0);
    let mut interpreter = S::Interpreter::default();
    let (mut pending, mut seen) = (vec![entry], HashSet::default());
    'paths: while let Some(start) = pending.pop() {
        for instruction in S::instructions(program, start) {
            if !seen.insert(instruction.ip()) {
                continue 'paths;
            }
            let is_followed = match instruction.flow() {
                Flow::IndirectJump => false,
                Flow::Call => {
                    instruction.target().is_some() && !S::calls_label(program, &instruction)
                }
                _ => {
                    let mut state = State::<S>::unknown(Role::Callee);
                    state.set(register, MARK);
                    S::step(&mut interpreter, &mut state, &instruction);
                    state.get(register) == MARK
                }
            };
            if !is_followed || seen.len() > MAX_INSTRUCTIONS {
                return false;
            }
            pending.extend(instruction.target());
            if !instruction.falls_through() {
                continue 'paths;
            }
        }
        // The path ran into bytes that are no instruction.
        return false;
    }
    true
}

//! How much of its register an argument or a result takes up, as far as a function's code shows.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use super::body::{Body, Explorer};
use super::{CallValue, Language, TailCallee, ValueWidth};
use crate::rule::Register;
use crate::synth::analysis::instruction_set::{Flow, Instruction, InstructionSet};
use crate::synth::program::Program;

/// The most functions that are followed through tail calls.
const MAX_CALLEES: usize = 16;

/// What an instruction does with the general registers.
#[derive(Default)]
pub struct Effect {
    pub reads: Vec<(Register, Read)>,
    pub writes: Vec<(Register, Write)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Read {
    /// The instruction computes with all 64 bits.
    Whole,
    /// The instruction looks at no more than the low 32 bits.
    Half,
    /// The instruction stores or passes on all 64 bits, which it might also do with a narrower
    /// value.
    Passed,
}

#[derive(Clone, Copy)]
pub enum Write {
    /// The register gets all 64 bits of this other one.
    Copy(Register),
    /// The outcome of a computation on 64 bits.
    Whole,
    /// A value below 2³¹, which means the same at any width.
    Small,
    /// A condition flag, written to the low byte. The other bytes are unchanged.
    Condition,
    Other,
}

pub trait Effects: InstructionSet {
    fn effect(program: &Program, instruction: &Self::Instruction) -> Effect;
}

/// The kinds of value that a register may hold, as a set of the bits below.
type Origins = u8;
const ARGUMENT: Origins = 1;
const WHOLE: Origins = 2;
const SMALL: Origins = 4;
const BOOLEAN: Origins = 8;
const OTHER: Origins = 16;

type RegisterOrigins = [Origins; 32];

/// What one function does with the value.
#[derive(Default)]
struct Evidence {
    reads: HashSet<Read>,
    returned: Origins,
}

impl<S: Effects> Explorer<'_, S> {
    pub(super) fn width(&mut self, entry: u64, value: CallValue) -> Option<ValueWidth> {
        match value {
            CallValue::Argument(register) => self.argument_width(entry, register),
            CallValue::Result => self.result_width(entry),
        }
    }

    fn argument_width(&mut self, entry: u64, register: Register) -> Option<ValueWidth> {
        let (body, mut registers) = (self.body(entry), [OTHER; _]);
        *registers.get_mut(usize::from(register.0))? = ARGUMENT;
        let Evidence { reads, returned } = follow(self.program, &body, entry, registers)?;
        let is_all_seen = !reads.contains(&Read::Passed)
            && returned & ARGUMENT == 0
            && !body.exits.has_unknown_exit;
        match reads.contains(&Read::Whole) {
            true => Some(ValueWidth::Whole),
            false => (is_all_seen && reads.contains(&Read::Half)).then_some(ValueWidth::Half),
        }
    }

    fn result_width(&mut self, entry: u64) -> Option<ValueWidth> {
        let (mut functions, mut next, mut returned) = (vec![entry], 0, 0);
        while let Some(&start) = functions.get(next) {
            let body = self.body(start);
            let own = follow(self.program, &body, start, [OTHER; _])?.returned;
            // A function with no result, or a wider one, may tail-call one that returns a boolean.
            returned |= if next > 0 && own & BOOLEAN != 0 { OTHER } else { own };
            returned |= if body.exits.has_unknown_exit { OTHER } else { 0 };
            for call in &body.exits.tail_calls {
                match call.callee {
                    TailCallee::Direct(callee) if functions.contains(&callee) => {}
                    TailCallee::Direct(callee) if functions.len() < MAX_CALLEES => {
                        functions.push(callee)
                    }
                    _ => returned |= OTHER,
                }
            }
            next += 1;
        }
        match returned & BOOLEAN != 0 {
            true => Some(ValueWidth::Boolean),
            false => (returned & !SMALL == WHOLE).then_some(ValueWidth::Whole),
        }
    }
}

/// Runs a dataflow analysis of the registers through the function. Returns `None` if the work
/// budget runs out.
fn follow<S: Effects>(
    program: &Program,
    body: &Body<S>,
    entry: u64,
    at_entry: RegisterOrigins,
) -> Option<Evidence> {
    let sides = body.side_entries.iter().map(|&side| (side, [OTHER; _]));
    let mut states: HashMap<u64, RegisterOrigins> = sides.chain([(entry, at_entry)]).collect();
    let mut pending: BTreeSet<u64> = states.keys().copied().collect();
    let mut evidence = Evidence::default();
    while let Some(address) = pending.pop_first() {
        program.spend(1).then_some(())?;
        let Some(instruction) = body.instructions.get(&address) else { continue };
        let after = step(program, body, instruction, states[&address], &mut evidence);
        for &(_, next) in body.edges.range((address, 0)..=(address, u64::MAX)) {
            let known = states.entry(next).or_default();
            let joined = std::array::from_fn(|index| known[index] | after[index]);
            if std::mem::replace(known, joined) != joined {
                pending.insert(next);
            }
        }
    }
    Some(evidence)
}

fn step<S: Effects>(
    program: &Program,
    body: &Body<S>,
    instruction: &S::Instruction,
    before: RegisterOrigins,
    evidence: &mut Evidence,
) -> RegisterOrigins {
    let (effect, flow, mut after) = (S::effect(program, instruction), instruction.flow(), before);
    let held = |register: Register| before[usize::from(register.0)];
    let reads = effect.reads.iter().filter(|&&(register, _)| held(register) & ARGUMENT != 0);
    evidence.reads.extend(reads.map(|&(_, read)| read));
    if flow == Flow::Return {
        evidence.returned |= held(S::RESULT);
    }

    // Go may pass an argument in any register, and keeps none across a call.
    let is_scratch = |&index: &usize| {
        body.exits.language != Language::C || S::SCRATCH.contains(&Register(index as u8))
    };
    let scratch = (0..before.len()).filter(is_scratch);
    let calls = flow == Flow::Call || instruction.is_system_call();
    let jumps = body.exits.tail_calls.binary_search_by_key(&instruction.ip(), |call| call.address);
    if (calls || jumps.is_ok()) && scratch.clone().any(|index| before[index] & ARGUMENT != 0) {
        evidence.reads.insert(Read::Passed);
    }
    if calls {
        scratch.for_each(|index| after[index] = OTHER);
        return after;
    }
    for (register, write) in effect.writes {
        after[usize::from(register.0)] = match write {
            Write::Copy(source) => held(source),
            Write::Whole => WHOLE,
            Write::Small => SMALL,
            Write::Condition if held(register) == SMALL => SMALL,
            Write::Condition => BOOLEAN,
            Write::Other => OTHER,
        };
    }
    after
}

//! Finds the instructions at which CFI contradicts the code.

use super::instruction_set::{Instruction, InstructionSet};
use super::layout::{FrameLayout, evaluate, evaluate_cfa};
use super::state::{Role, State};
use super::trace::{Trace, TraceScope, Tracer};
use super::value::{Base, Value};
use crate::rule::{Cfa, Frame, Register, RegisterRule, Rule};
use crate::synth::CfiFault;
use crate::synth::program::Program;

/// Returns each instruction with wrong CFI. Traces from each of `entries` whose CFI describes a
/// function entry.
pub fn faults<S: InstructionSet>(program: &Program, entries: &[u64]) -> Vec<(u64, CfiFault)> {
    let mut tracer = Tracer::<S>::default();
    let mut faults = Vec::new();
    for &entry in entries.iter().filter(|&&entry| is_entry_rule::<S>(program, entry)) {
        let trace = tracer.trace(program, entry, &State::entry(), &TraceScope::Audit);
        if let Some(trace) = trace.filter(|trace| trace.is_confirmed || trace.has_aligned_call) {
            visit_faults(program, &mut tracer, &trace, |pc, fault| faults.push((pc, fault)));
        }
    }
    faults
}

/// Returns whether the CFI at `address` describes a function's entry.
pub fn is_entry_rule<S: InstructionSet>(program: &Program, address: u64) -> bool {
    plain_frame::<S>(program, address).is_some_and(|frame| {
        evaluate_cfa(&frame.cfa, &State::<S>::entry(), address) == Value::Stack(Base::Cfa, 0)
            && frame.registers.is_empty()
    })
}

pub fn visit_faults<S: InstructionSet>(
    program: &Program,
    tracer: &mut Tracer<S>,
    trace: &Trace<S>,
    mut visit: impl FnMut(u64, CfiFault),
) {
    // The end address of the previous instruction, and the CFA that the CFI gave for it.
    let mut previous = None;
    tracer.replay(program, trace, |instruction, state| {
        let pc = instruction.ip();
        let Some(frame) = plain_frame::<S>(program, pc).filter(|_| state.role == Role::Callee)
        else {
            return;
        };
        let cfa = evaluate_cfa(&frame.cfa, state, pc);
        // Even on an unknown stack, the CFA must not move from one instruction to the next.
        let has_drifted = match (previous.replace((instruction.next_ip(), cfa)), cfa) {
            (Some((next, Value::Stack(old @ Base::Moved(_), a))), Value::Stack(new, b)) => {
                next == pc && old == new && a != b
            }
            _ => false,
        };
        if let Some(fault) =
            fault(frame, state, pc).or(has_drifted.then_some(CfiFault::CfaBaseLost))
        {
            visit(pc, fault);
        }
    });
}

/// Returns the rule at `address`, if it is of a kind that [`fault`] can judge.
pub fn plain_frame<'a, S: InstructionSet>(program: &'a Program, address: u64) -> Option<&'a Frame> {
    match program.rule_at(address)? {
        Rule::Frame(frame) if !frame.signal && frame.register(S::SP).is_none() => Some(frame),
        _ => None,
    }
}

pub fn fault<S: InstructionSet>(frame: &Frame, state: &State<S>, pc: u64) -> Option<CfiFault> {
    match evaluate_cfa(&frame.cfa, state, pc) {
        Value::Stack(Base::Cfa, 0) => {}
        Value::Stack(Base::Cfa, error) => return Some(CfiFault::CfaOffBy(error)),
        Value::Stack(Base::Moved(_), _) if matches!(frame.cfa, Cfa::Offset(..)) => {
            // If nothing else locates the CFA, the change to sp may be a restore that we can't
            // follow, so don't report it.
            return FrameLayout::of(state).map(|_| CfiFault::CfaBaseLost);
        }
        _ => {
            let is_restored = |base| state.get(base) == Value::Entry(base);
            let is_lost = matches!(frame.cfa, Cfa::Offset(base, _) if is_restored(base));
            return is_lost.then_some(CfiFault::CfaBaseLost);
        }
    }
    let saved = S::CALLEE_SAVED.iter().map(|&register| (register, frame.register(register)));
    let mut registers = std::iter::once((S::PC, Some(&frame.return_address))).chain(saved);
    let (register, _) = registers.find(|&(r, rule)| is_misplaced(r, rule, state, pc))?;
    Some(CfiFault::Misplaced(register))
}

fn is_misplaced<S: InstructionSet>(
    register: Register,
    rule: Option<&RegisterRule>,
    state: &State<S>,
    pc: u64,
) -> bool {
    let wanted = Value::Entry(register);
    // A register is misplaced only if the function has saved it, which shows that it means to
    // preserve it.
    let has_left =
        |holder| state.get(holder) != wanted && state.slots.iter().any(|slot| slot.value == wanted);
    let found = match rule {
        None => return has_left(register),
        Some(&RegisterRule::Register(holder)) if Some(holder) == S::LINK => {
            return has_left(holder);
        }
        Some(RegisterRule::AtCfa(offset)) => state.load(Value::Stack(Base::Cfa, 0).plus(*offset)),
        Some(RegisterRule::At(address)) => {
            evaluate(address, state, pc).map_or(Value::Unknown, |address| state.load(address))
        }
        Some(_) => return false,
    };
    matches!(found, Value::Entry(_)) && found != wanted
}

//! Finds where the CFI of libgcc's `_Unwind_RaiseException` and similar functions stops being true.
//!
//! They call `uw_install_context`, which overwrites their saved registers and return address with
//! those of the exception handler, and then jump there. No rule can recover the caller.

use std::ops::Range;

use super::instruction_set::{Flow, Instruction, InstructionSet};
use super::withdraw::until_exit;
use crate::rule::Rule;
use crate::synth::program::Program;

/// The last two calls are the one that overwrites the frame, and a hook for debuggers.
const LAST_CALLS: usize = 2;

/// Returns the calls during which such a function's caller is lost.
pub fn overwriting_calls<S: InstructionSet>(program: &Program) -> Vec<Range<u64>> {
    let switches = S::switches_to_handlers(program).into_iter();
    switches.flat_map(|switch| calls_before::<S>(program, switch)).collect()
}

/// Returns failing rules from those calls to the end of the epilogue, which a plain return may
/// share.
pub fn while_handler_is_installed<S: InstructionSet>(program: &Program) -> Vec<(Range<u64>, Rule)> {
    let calls = overwriting_calls::<S>(program).into_iter();
    calls.flat_map(|call| until_exit::<S>(program, call.start)).collect()
}

fn calls_before<S: InstructionSet>(program: &Program, switch: u64) -> Vec<Range<u64>> {
    let start = program.function_at(switch).start;
    let mut calls = Vec::new();
    for instruction in S::instructions(program, start).take_while(|i| i.ip() < switch) {
        let target = instruction.target();
        let stays_before_switch = target.is_some_and(|to| (instruction.ip()..switch).contains(&to));
        if instruction.flow() == Flow::Call {
            calls.push(instruction.ip()..instruction.next_ip());
        } else if !instruction.falls_through() && !stays_before_switch {
            calls.clear();
        }
    }
    calls.split_off(calls.len().saturating_sub(LAST_CALLS))
}

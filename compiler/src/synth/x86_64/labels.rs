//! Recognises calls to a function's own label, as in retpolines and return thunks.

use std::ops::Range;

use iced_x86::Instruction;

use crate::arch::x86_64::RSP;
use crate::rule::{Cfa, Rule};
use crate::synth::analysis::instruction_set::Instruction as _;
use crate::synth::program::Program;

/// `pause; lfence; jmp .-5`, the loop in which a retpoline catches speculation.
const TRAP_LOOP: [u8; 7] = [0xf3, 0x90, 0x0f, 0xae, 0xe8, 0xeb, 0xf9];

pub fn calls_label(program: &Program, call: &Instruction) -> bool {
    let Some(target) = call.target() else { return false };
    match *program.memory.code(target) {
        // `mov [rsp], REGISTER; ret`
        [0x48 | 0x4c, 0x89, operands, 0x24, 0xc3, ..] => operands & 0xc7 == 0x04,
        // `lea rsp, [rsp+8]` and `add rsp, 8`
        [0x48, 0x8d, 0x64, 0x24, 0x08, ..] | [0x48, 0x83, 0xc4, 0x08, ..] => true,
        // `pop REGISTER`
        [0x58..=0x5f, ..] | [0x41, 0x58..=0x5f, ..] => target == call.next_ip(),
        _ => false,
    }
}

/// Returns the functions with CFI that hold one of gcc's retpolines. The code is searched only if
/// some FDE ends like one: with a new row for the two instructions after the loop.
pub fn retpoline_users(program: &Program, may_read_all: bool) -> Vec<Range<u64>> {
    // A jump's tail has 5 bytes, but so has a call of `abort`, with which many functions end. A
    // return thunk's has 6, or 7 with an `int3`.
    let tail_bytes = if may_read_all { 5..8 } else { 6..8 };
    const CALL_AND_LOOP_BYTES: u64 = 5 + TRAP_LOOP.len() as u64;
    let has_pushed =
        |rule: &Rule| matches!(rule, Rule::Frame(frame) if frame.cfa == Cfa::Offset(RSP, 16));
    let is_tail = |row: Range<u64>| {
        tail_bytes.contains(&(row.end - row.start)) && {
            let function = program.function_at(row.start);
            function.end == row.end
                && row.start - function.start >= CALL_AND_LOOP_BYTES
                && program.memory.data(row.start - TRAP_LOOP.len() as u64) == Some(TRAP_LOOP)
        }
    };
    if !program.known_rows_where(has_pushed).any(is_tail) {
        return Vec::new();
    }
    let code = program.image.headers.code().into_iter();
    let loops = code.flat_map(|range| program.memory.find(range, &TRAP_LOOP));
    let mut users: Vec<_> = loops.map(|address| program.function_at(address)).collect();
    users.retain(|function| !function.is_empty());
    users.dedup();
    users
}

//! Finds glibc's context switches, and other functions that move the stack pointer without CFI.

use std::ops::Range;

use super::X86_64;
use crate::arch::x86_64::RSP;
use crate::rule::{RegisterRule, Rule};
use crate::synth::analysis::withdraw::until_exit;
use crate::synth::program::Program;

/// The offsets of rsp and rip in a `ucontext_t`.
const SAVED_RSP: i64 = 160;
const SAVED_RIP: i64 = 168;

pub fn moves_stack_pointer(program: &Program, function: &Range<u64>) -> bool {
    const ENDBR64: &[u8] = b"\xf3\x0f\x1e\xfa";
    let code = program.memory.code(function.start);
    match code.strip_prefix(ENDBR64).unwrap_or(code) {
        // `push REGISTER`
        [0x50..=0x57, ..] | [0x41, 0x50..=0x57, ..] => true,
        // `sub rsp, N` and `lea rsp, [rsp-N]`
        [0x48, 0x81 | 0x83, 0xec, ..] | [0x48, 0x8d, 0x64 | 0xa4, 0x24, ..] => true,
        // `mov [rdi+128], rbx`, with which `swapcontext` starts to fill in a `ucontext_t`
        [0x48, 0x89, 0x9f, 0x80, 0, 0, 0, ..] => true,
        _ => false,
    }
}

/// Withdraws the CFI of `setcontext` once it names the new context as its caller. The pc of a
/// context from `makecontext` is no return address, so it would be taken for the function before.
pub fn in_setcontext(program: &Program) -> Vec<(Range<u64>, Rule)> {
    let reads_context = |rule: &Rule| {
        matches!(rule, Rule::Frame(frame) if !frame.signal
            && frame.return_address == RegisterRule::AtCfa(SAVED_RIP)
            && frame.register(RSP) == Some(&RegisterRule::AtCfa(SAVED_RSP)))
    };
    let rows = program.known_rows_where(reads_context);
    rows.flat_map(|row| until_exit::<X86_64>(program, row.start)).collect()
}

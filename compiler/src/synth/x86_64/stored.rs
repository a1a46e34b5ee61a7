//! Finds the code that stores a function's address in memory, as the maker of a fiber's stack does.

use std::cell::LazyCell;
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind};

use crate::synth::analysis::instruction_set::{Instruction as _, StoredFunction};
use crate::synth::linkage::Dynamic;
use crate::synth::program::Program;

/// How many instructions after the one that takes an address may store it.
const MAX_INSTRUCTIONS: usize = 32;
/// How far from that instruction the maker may align the stack.
const MAX_ALIGNMENT_DISTANCE: u64 = 64;

/// Searches `code` for the stores of addresses that pass `is_function`.
pub fn stored_functions(
    program: &Program,
    code: &[Range<u64>],
    is_function: impl Fn(u64) -> bool,
) -> Vec<StoredFunction> {
    // A constant is an address only in an executable that can't be moved.
    let is_fixed = program.image.headers.segments.first().is_some_and(|s| s.addresses().start > 0);
    let slots = LazyCell::new(|| Dynamic::read(program.image).slots_of_own_symbols());
    let mut found = Vec::new();
    let mut search = |start: u64, bytes: &[u8]| {
        for (at, window) in (start..).zip(bytes.windows(8)) {
            let word = |from: usize| i32::from_le_bytes([0, 1, 2, 3].map(|i| window[from + i]));
            let relative = || (at + 7).wrapping_add_signed(word(3).into());
            let entry = match *window {
                // `lea REGISTER, [rip+N]`, and `mov REGISTER, [rip+N]` from the GOT
                [0x48 | 0x4c, 0x8d, operands, ..] if operands & 0xc7 == 0x05 => Some(relative()),
                [0x48 | 0x4c, 0x8b, operands, ..] if operands & 0xc7 == 0x05 => {
                    slots.get(&relative()).copied()
                }
                // `mov REGISTER, N`, `mov [REGISTER], N` and `mov [REGISTER+OFFSET], N`
                [0xb8..=0xbf, ..] if is_fixed => Some(word(1) as u64),
                [0x48 | 0x49, 0xc7, 0x00..=0x07, ..] if is_fixed => Some(word(3) as u64),
                [0x48 | 0x49, 0xc7, 0x40..=0x47, ..] if is_fixed => Some(word(4) as u64),
                _ => None,
            };
            if let Some(entry) = entry.filter(|&entry| is_function(entry) && stores(program, at)) {
                found.push(StoredFunction { entry, aligns_stack: aligns_pointer(program, at) });
            }
        }
    };
    for range in code {
        program.memory.scan(range.clone(), &mut search);
    }
    found
}

/// Returns whether the value that the instruction at `taker` makes goes to memory.
fn stores(program: &Program, taker: u64) -> bool {
    // This is a part of the search, whose work the size of the code limits, and not the budget.
    let decoder = Decoder::with_ip(64, program.memory.code(taker), taker, DecoderOptions::NONE);
    let mut instructions = decoder.into_iter().take(MAX_INSTRUCTIONS);
    let Some(first) = instructions.next() else { return false };
    let holder = first.op0_register().full_register();
    // A compiler may gather neighbouring words in a vector before it stores them.
    let is_store = |next: &Instruction| match next.mnemonic() {
        Mnemonic::Mov => next.op0_kind() == OpKind::Memory && next.op1_register() == holder,
        Mnemonic::Movq | Mnemonic::Vmovq | Mnemonic::Pinsrq => next.op1_register() == holder,
        Mnemonic::Vpinsrq => next.op2_register() == holder,
        _ => false,
    };
    let keeps_value = |next: &Instruction| {
        next.falls_through()
            && next.mnemonic() != Mnemonic::Call
            && next.op0_register().full_register() != holder
    };
    first.op0_kind() == OpKind::Memory || instructions.take_while(keeps_value).any(|i| is_store(&i))
}

/// Returns whether `and REGISTER, -16` is near `address`, for a register other than rsp.
fn aligns_pointer(program: &Program, address: u64) -> bool {
    let near = address.saturating_sub(MAX_ALIGNMENT_DISTANCE)..address + MAX_ALIGNMENT_DISTANCE;
    near.filter_map(|at| program.memory.data(at)).any(|bytes| match bytes {
        [0x48, 0x83, 0xe4, _] => false,
        bytes => matches!(bytes, [0x48 | 0x49, 0x83, 0xe0..=0xe7, 0xf0]),
    })
}

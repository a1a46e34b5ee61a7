//! Finds what a tracer needs to know about a function: the instructions by which it exits, and the
//! widths of its arguments and result.
//!
//! A tracer puts breakpoints on the exits, and one inside an instruction or in data would corrupt
//! the program. So only code that is proved reachable is reported, and anything doubtful is left
//! out.

mod body;
mod extents;
mod sweep;
mod tables;
pub(super) mod widths;

use std::collections::BTreeMap;
use std::ops::Range;

use super::analysis::instruction_set::InstructionSet;
use super::program::Program;
use super::{Aarch64, X86_64, instructions};
use crate::compile::CallFrames;
use crate::elf::{Image, Input};
use crate::{Arch, Error, Register};
use body::Explorer;
use extents::Extents;
pub use extents::Language;
use widths::Effects;

/// The ways out of a function, its cold parts and exception handlers included.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exits {
    /// The addresses of its return instructions, sorted.
    pub returns: Vec<u64>,
    /// The tail calls, sorted by address. A jump through a table has one for each callee.
    pub tail_calls: Vec<TailCall>,
    /// The function may also exit by a jump whose target can't be determined.
    pub has_unknown_exit: bool,
    pub language: Language,
}

/// A jump to the start of a function, with the stack as it was at the call. The function may be the
/// same one, if it loops to its first instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TailCall {
    /// The address of the jump.
    pub address: u64,
    /// The instruction that runs next if the jump is not taken.
    pub otherwise: Option<u64>,
    pub callee: TailCallee,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TailCallee {
    /// The function at this address.
    Direct(u64),
    /// The function that the pointer at this address refers to. The pointer is usually a GOT slot.
    Slot(u64),
}

/// Returns the exits of the functions at `entries`, and of all functions that those reach by direct
/// tail calls.
///
/// `symbols` has the address range of each named function. The range is empty if the size isn't
/// known.
pub fn exits(
    elf: &dyn Input,
    symbols: &[Range<u64>],
    entries: &[u64],
) -> Result<BTreeMap<u64, Exits>, Error> {
    with_program(elf, symbols, |program, extents| match program.image.headers.arch {
        Arch::X86_64 => exits_for::<X86_64>(program, extents, entries),
        Arch::Aarch64 => exits_for::<Aarch64>(program, extents, entries),
    })
}

fn exits_for<S: InstructionSet>(
    program: &Program,
    extents: &Extents,
    entries: &[u64],
) -> BTreeMap<u64, Exits> {
    let mut explorer = Explorer::<S>::new(program, extents);
    let (mut found, mut pending) = (BTreeMap::new(), entries.to_vec());
    while let Some(entry) = pending.pop() {
        found.entry(entry).or_insert_with(|| {
            let exits = explorer.body(entry).exits;
            pending.extend(exits.tail_calls.iter().filter_map(|call| match call.callee {
                TailCallee::Direct(callee) => Some(callee),
                TailCallee::Slot(_) => None,
            }));
            exits
        });
    }
    found
}

#[derive(Clone, Copy, Debug)]
pub enum CallValue {
    /// The argument in this register.
    Argument(Register),
    Result,
}

/// How much of a 64-bit register holds a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueWidth {
    /// The low byte. The others may be anything.
    Boolean,
    /// No more than the low 32 bits.
    Half,
    Whole,
}

/// Returns the width of `value` for each of the functions at `entries` whose code shows it.
pub fn widths(
    elf: &dyn Input,
    symbols: &[Range<u64>],
    entries: &[u64],
    value: CallValue,
) -> Result<BTreeMap<u64, ValueWidth>, Error> {
    fn each<S: Effects>(
        mut explorer: Explorer<S>,
        entries: &[u64],
        value: CallValue,
    ) -> BTreeMap<u64, ValueWidth> {
        entries.iter().filter_map(|&entry| Some((entry, explorer.width(entry, value)?))).collect()
    }
    with_program(elf, symbols, |program, extents| match program.image.headers.arch {
        Arch::X86_64 => each(Explorer::<X86_64>::new(program, extents), entries, value),
        Arch::Aarch64 => each(Explorer::<Aarch64>::new(program, extents), entries, value),
    })
}

fn with_program<T>(
    elf: &dyn Input,
    symbols: &[Range<u64>],
    analyze: impl FnOnce(&Program, &Extents) -> T,
) -> Result<T, Error> {
    let image = Image::open(elf)?;
    image.require_code()?;
    let (extents, no_rules) = (Extents::read(&image, symbols)?, CallFrames::default());
    let mut program = Program::new(&image, &no_rules, instructions(&image));
    program.set_boundaries(extents.starts().collect(), Vec::new());
    Ok(analyze(&program, &extents))
}

//! Checks a binary's CFI against what its code proves.

use std::fmt;
use std::ops::Range;

use super::analysis::instruction_set::InstructionSet;
use super::program::Program;
use super::{Aarch64, X86_64, analysis, instructions};
use crate::Arch;
use crate::compile::CallFrames;
use crate::elf::Image;
use crate::rule::{Register, Rule, Source};
use crate::table::Table;

/// A function whose CFI is wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WrongCfi {
    /// The code of its FDE.
    pub function: Range<u64>,
    /// The first instruction with a wrong CFA, or else with any fault.
    pub address: u64,
    pub fault: CfiFault,
    /// How many of its instructions have some fault.
    pub instructions: u64,
}

/// What is wrong with a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CfiFault {
    /// The CFA is this many bytes too high.
    CfaOffBy(i32),
    /// The CFA is based on a register that has since been realigned or overwritten.
    CfaBaseLost,
    /// A callee overwrites the return address and the saved registers.
    Overwritten,
    /// The caller's value of a register, or the return address, is somewhere else.
    Misplaced(Register),
}

impl CfiFault {
    fn is_minor(self) -> bool {
        matches!(self, Self::Misplaced(_))
    }

    /// Describes the fault, using `arch`'s register names.
    pub fn display(self, arch: Arch) -> impl fmt::Display {
        fmt::from_fn(move |f| match self {
            Self::CfaOffBy(error) => {
                let direction = if error < 0 { "low" } else { "high" };
                write!(f, "the CFA is {} bytes too {direction}", error.unsigned_abs())
            }
            Self::CfaBaseLost => f.write_str("the CFA counts from a register that has changed"),
            Self::Overwritten => f.write_str("this call overwrites the return address"),
            Self::Misplaced(register) => {
                let register = register.display(arch);
                write!(f, "the caller's {register} is not where the CFI says")
            }
        })
    }
}

/// Returns the functions with wrong CFI, in order. Only faults that the code proves are reported,
/// and not those that the compiler repairs.
pub fn audit(image: &Image, cfi: &CallFrames) -> Vec<WrongCfi> {
    match image.headers.arch {
        Arch::X86_64 => audit_for::<X86_64>(image, cfi),
        Arch::Aarch64 => audit_for::<Aarch64>(image, cfi),
    }
}

fn audit_for<S: InstructionSet>(image: &Image, cfi: &CallFrames) -> Vec<WrongCfi> {
    let mut program = Program::new(image, cfi, instructions(image));
    let starts: Vec<u64> = cfi.functions.iter().map(|f| f.start).collect();
    program.set_boundaries(starts.clone(), Vec::new());
    let mut faults = analysis::faults::<S>(&program, &starts);
    let repaired = analysis::repair::<S>(image, cfi);
    faults.retain(|&(address, _)| repaired.find(address).is_none());
    let calls = analysis::overwriting_calls::<S>(&program);
    faults.extend(calls.iter().map(|call| (call.start, CfiFault::Overwritten)));
    faults.sort_unstable();
    faults.dedup_by_key(|(address, _)| *address);

    let mut wrong: Vec<WrongCfi> = Vec::new();
    for (address, fault) in faults {
        let function = program.function_at(address);
        match wrong.last_mut() {
            Some(last) if last.function == function => {
                last.instructions += 1;
                if last.fault.is_minor() && !fault.is_minor() {
                    (last.address, last.fault) = (address, fault);
                }
            }
            _ => wrong.push(WrongCfi { function, address, fault, instructions: 1 }),
        }
    }
    wrong
}

/// The right rule for an instruction whose CFI is wrong.
pub struct Correction {
    pub code: Range<u64>,
    pub wrong: Rule,
    pub rule: Rule,
    /// Whether the wrong rule misses the return address, and not just a saved register.
    pub moves_caller: bool,
}

/// Returns the corrections to `table` for the code of one FDE, in order. The work is taken from
/// `budget`, which counts instructions.
pub fn corrections(
    image: &Image,
    table: &Table,
    fde: &Range<u64>,
    budget: &mut u64,
) -> Vec<Correction> {
    let mut known = CallFrames { functions: vec![fde.clone()], ..CallFrames::default() };
    let mut last = None;
    for address in fde.clone() {
        let word = table.word_at(address);
        let (_, id) = match last.filter(|&(same, _)| same == word) {
            Some(last) => last,
            None => *last.insert((word, table.decode(word).map(|rule| known.rows.intern(rule)))),
        };
        id.into_iter().for_each(|id| known.rows.push(address..address + 1, id, Source::EhFrame));
    }
    let program = Program::new(image, &known, vec![fde.clone()]);
    let allowed = program.budget().min(*budget);
    program.set_budget(allowed);
    let found = match image.headers.arch {
        Arch::X86_64 => analysis::corrections::<X86_64>(&program, fde),
        Arch::Aarch64 => analysis::corrections::<Aarch64>(&program, fde),
    };
    *budget = budget.saturating_sub(allowed - program.budget() + (fde.end - fde.start));
    found
}

//! Code that is entered with a live frame from code that has CFI, or whose CFI is a half-truth.

use std::ops::Range;

use super::Aarch64;
use super::decode::{instruction_at, instructions};
use super::instruction::{LENGTH, Operand, Operation, Transfer};
use crate::arch::aarch64::{SP, X29, X30, x};
use crate::expression::{Expression, Op};
use crate::rule::{Frame, Register, RegisterRule, Rule};
use crate::synth::analysis::instruction_set::{Instruction, InstructionSet};
use crate::synth::analysis::state::{Role, State};
use crate::synth::analysis::trace::{Scope, Tracer};
use crate::synth::program::Program;

/// To work around an erratum, a linker moves one instruction to a veneer, and branches there and
/// back. The veneer has the rules of the place that it stands for.
pub fn erratum_veneers(program: &Program, gap: &Range<u64>) -> Vec<(Range<u64>, Rule)> {
    let veneer = |jump: u64, back: u64| {
        let (start, origin) = (jump.checked_sub(LENGTH)?, back.checked_sub(LENGTH)?);
        let is_elsewhere = start >= gap.start && program.gap_at(origin).is_none();
        let origin = instruction_at(program, Some(origin).filter(|_| is_elsewhere)?)?;
        let row = |at: u64, like| Some((at..at + LENGTH, program.rule_at(like)?.clone()));
        let rows = [row(start, origin.address)?, row(jump, back)?];
        (origin.operation == Operation::Jump(start)).then_some(rows)
    };
    let code = instructions(program, gap.start).take_while(|i| i.address < gap.end);
    let veneers = code.filter_map(|instruction| match instruction.operation {
        Operation::Jump(back) => veneer(instruction.address, back),
        _ => None,
    });
    veneers.flatten().collect()
}

/// glibc's CFI for `clone` describes the parent, also where the child runs the same instructions.
pub fn after_clone(program: &Program, code: &Range<u64>) -> Vec<(Range<u64>, Rule)> {
    /// `mov x8, #0`
    const LOAD_NUMBER: u32 = 0xd280_0008;
    let loads = Aarch64::CLONE_SYSTEM_CALLS.map(|number| LOAD_NUMBER | (number as u32) << 5);
    let places =
        loads.iter().flat_map(|load| program.memory.find(code.clone(), &load.to_le_bytes()));
    let mut rows = Vec::new();
    let mut tracer = Tracer::<Aarch64>::default();
    for function in places.map(|place| program.function_at(place)).filter(|f| !f.is_empty()) {
        let (entry, scope) = (function.start, Scope::Within(function));
        let Some(trace) = tracer.trace(program, entry, &State::entry(), &scope) else { continue };
        tracer.replay(program, &trace, |instruction, state| {
            let rule = match (state.role, program.rule_at(instruction.ip())) {
                (Role::Outermost, _) => Rule::Outermost,
                (Role::Cloned, Some(Rule::Frame(frame))) => {
                    let in_parent =
                        vec![Op::Register(Aarch64::RESULT), Op::Branch(3), Op::Outermost, Op::Cfa];
                    Rule::Frame(frame.clone().with(SP, RegisterRule::Value(Expression(in_parent))))
                }
                _ => return,
            };
            rows.push((instruction.ip()..instruction.next_ip(), rule));
        });
    }
    rows
}

/// CFI that names another register for the return address does so for a whole function, as in
/// glibc's `rawmemchr`. It is only true once the link register has been copied there.
pub fn before_link_is_copied(program: &Program) -> Vec<(Range<u64>, Rule)> {
    fn other_link(rule: &Rule) -> Option<Register> {
        match rule {
            Rule::Frame(Frame { return_address: RegisterRule::Register(link), .. }) => {
                Some(*link).filter(|&link| link != X30)
            }
            _ => None,
        }
    }
    let rows = program.known_rows_where(|rule| other_link(rule).is_some()).filter_map(|row| {
        let is_start = program.function_at(row.start).start == row.start;
        let link = other_link(program.rule_at(row.start).filter(|_| is_start)?)?;
        let mut code = instructions(program, row.start).take_while(|i| i.address < row.end);
        let first = code.find(|i| [link, X30, SP].iter().any(|&register| i.writes_to(register)))?;
        let is_copy = first.writes_to(link) && first.copies() == Some(X30);
        is_copy.then(|| (row.start..first.next_ip(), Rule::Frame(Frame::at_entry(Aarch64::ARCH))))
    });
    rows.collect()
}

/// A function that uses `__builtin_eh_return` saves x0 to x3, and stores the handler's address
/// over its own return address.
pub fn switches_to_handlers(program: &Program) -> Vec<u64> {
    let saves_arguments = |rule: &Rule| matches!(rule, Rule::Frame(frame) if matches!(frame.register(x(3)), Some(RegisterRule::AtCfa(_))));
    let rows = program.known_rows_where(saves_arguments);
    let code = rows
        .flat_map(|row| instructions(program, row.start).take_while(move |i| i.address < row.end));
    let switches = code.filter(|instruction| match instruction.operation {
        Operation::Store(Transfer {
            registers, base: X29, offset: Operand::Immediate(8), ..
        }) => registers[0] != Some(X30),
        _ => false,
    });
    switches.map(|switch| switch.address).collect()
}

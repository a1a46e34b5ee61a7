//! Rules for code that is entered with a live frame from code that has CFI, and corrections for CFI
//! that is known to be misleading.

use std::ops::Range;

use super::Aarch64;
use super::decode::{instruction_at, instructions, search};
use super::instruction::{Formula, LENGTH, Operand, Operation, Transfer};
use crate::arch::aarch64::{SP, X29, X30, x};
use crate::expression::{Expression, Op};
use crate::rule::{Cfa, Frame, Register, RegisterRule, Rule};
use crate::synth::analysis::instruction_set::{Instruction, InstructionSet};
use crate::synth::analysis::state::{Role, State};
use crate::synth::analysis::trace::{TraceScope, Tracer};
use crate::synth::analysis::withdraw::always_failing;
use crate::synth::program::Program;

/// Returns rules for erratum veneers. To work around a CPU erratum, a linker moves one instruction
/// to a veneer, and branches there and back. The veneer gets the rules of the original location.
pub fn erratum_veneers(program: &Program, gap: &Range<u64>) -> Vec<(Range<u64>, Rule)> {
    let veneer = |jump: u64, back: u64| {
        let (start, origin) = (jump.checked_sub(LENGTH)?, back.checked_sub(LENGTH)?);
        let is_elsewhere = start >= gap.start && program.gap_at(origin).is_none();
        let origin = instruction_at(program, Some(origin).filter(|_| is_elsewhere)?)?;
        let row =
            |at: u64, like| Some(program.counted(at..at + LENGTH, program.rule_at(like)?.clone()));
        if origin.operation != Operation::Jump(start) {
            return None;
        }
        Some([row(start, origin.address)?, row(jump, back)?])
    };
    let code = instructions(program, gap.start).take_while(|i| i.address < gap.end);
    let veneers = code.filter_map(|instruction| match instruction.operation {
        Operation::Jump(back) => veneer(instruction.address, back),
        _ => None,
    });
    veneers.flatten().collect()
}

/// Returns a rule for the jump through which glibc calls `main` in a static program. The jump
/// follows the last call in `_start`, whose CFI marks it as outermost too.
pub fn jump_to_main(program: &Program) -> Option<(Range<u64>, Rule)> {
    const MAX_START: usize = 32;
    // The CFI of `_start` may begin after a BTI landing pad.
    let entry = program.image.headers.entry.wrapping_add(LENGTH);
    let start = program.function_at(entry);
    let code = instructions(program, entry).take_while(|i| i.address < start.end).take(MAX_START);
    let code: Vec<_> =
        code.filter(|i| !matches!(i.operation, Operation::Nop | Operation::LandingPad)).collect();
    let [.., call, jump] = &code[..] else { return None };
    let is_wrapper = matches!(program.rule_at(entry), Some(Rule::Outermost))
        && matches!(call.operation, Operation::Call(_))
        && matches!(jump.operation, Operation::Jump(main) if !start.contains(&main));
    is_wrapper
        .then(|| (call.next_ip()..jump.next_ip(), Rule::Frame(Frame::at_entry(Aarch64::ARCH))))
}

/// Corrects glibc's `clone`, whose CFI describes the parent even where the child runs the same
/// instructions.
pub fn after_clone(program: &Program, code: &Range<u64>) -> Vec<(Range<u64>, Rule)> {
    /// `mov x8, #N`
    const LOAD_NUMBER: (u32, u32) = (0xd280_0008, 0xffe0_001f);
    let numbers = Aarch64::CLONE_SYSTEM_CALLS.map(|number| Some(Formula::Constant(number)));
    let mut functions = Vec::new();
    search(program, code, LOAD_NUMBER, |load, _| {
        functions
            .extend(numbers.contains(&load.formula()).then(|| program.function_at(load.address)));
    });
    functions.dedup();
    let mut rows = Vec::new();
    let mut tracer = Tracer::<Aarch64>::default();
    for function in functions.into_iter().filter(|function| !function.is_empty()) {
        let (entry, scope) = (function.start, TraceScope::Within(function));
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
            rows.push(program.counted(instruction.ip()..instruction.next_ip(), rule));
        });
    }
    rows
}

/// Corrects glibc's `swapcontext`, which points the link register at its own end without saying so
/// in its CFI.
pub fn after_link_is_lost(program: &Program, code: &Range<u64>) -> Vec<(Range<u64>, Rule)> {
    /// `adr x30, LABEL`
    const SET_LINK: (u32, u32) = (0x1000_001e, 0x9f00_001f);
    let at_entry = Frame::at_entry(Aarch64::ARCH);
    let mut rows = Vec::new();
    search(program, code, SET_LINK, |set, _| {
        let rest = set.next_ip()..program.function_at(set.address).end;
        let is_undescribed =
            |at| matches!(program.rule_at(at), Some(Rule::Frame(f)) if *f == at_entry);
        if let Some(Formula::Address(label)) = set.formula()
            && rest.contains(&label)
            && is_undescribed(rest.start)
            && is_undescribed(label)
            && program.spend(1)
        {
            rows.push(program.counted(rest, always_failing::<Aarch64>(&at_entry)));
        }
    });
    rows
}

/// Corrects glibc's `longjmp` and `setcontext`. Their CFA is the buffer in x0, and their CFI
/// doesn't say that the caller's stack pointer is something else.
pub fn in_context_switches(program: &Program) -> Vec<(Range<u64>, Rule)> {
    fn counts_from_buffer(rule: &Rule) -> Option<&Frame> {
        let Rule::Frame(frame) = rule else { return None };
        (frame.cfa == Cfa::Offset(x(0), 0) && frame.register(SP).is_none()).then_some(frame)
    }
    // Nothing is saved above a real CFA, so this one must be a buffer.
    let reads_buffer = |rule: &Rule| {
        counts_from_buffer(rule)
            .is_some_and(|f| matches!(f.return_address, RegisterRule::AtCfa(0..)))
    };
    let rows = program.known_rows_where(reads_buffer).flat_map(|row| {
        let end = program.function_at(row.start).end;
        instructions(program, row.start).take_while(move |i| i.address < end).map_while(|i| {
            let frame = counts_from_buffer(program.rule_at(i.address)?)?;
            Some(program.counted(i.address..i.next_ip(), always_failing::<Aarch64>(frame)))
        })
    });
    rows.collect()
}

/// Corrects glibc's `_dl_runtime_resolve`. The PLT header pushes x16 and x30 before jumping to it,
/// and its CFI finds x30 there but leaves the push out of the CFA.
pub fn in_lazy_resolver(program: &Program) -> Vec<(Range<u64>, Rule)> {
    const PUSHED: i64 = 16;
    fn described_height(rule: &Rule) -> Option<i64> {
        match rule {
            &Rule::Frame(Frame {
                cfa: Cfa::Offset(SP, height),
                return_address: RegisterRule::AtCfa(8),
                ..
            }) => Some(height),
            _ => None,
        }
    }
    let rule = |height: i64| {
        Rule::Frame(match height.saturating_add(PUSHED) {
            0 => Frame::at_entry(Aarch64::ARCH),
            height => Frame::new(Cfa::Offset(SP, height), RegisterRule::AtCfa(8 - PUSHED)),
        })
    };
    let mut rows = Vec::new();
    for row in program.known_rows_where(|rule| described_height(rule) == Some(0)) {
        let function = program.function_at(row.start);
        // A BTI landing pad may come first.
        let is_start = function.contains(&row.start) && row.start - function.start <= LENGTH;
        let last = instruction_at(program, function.end.wrapping_sub(LENGTH));
        if is_start && last.is_some_and(|last| last.operation == Operation::JumpTo(x(16))) {
            let code = instructions(program, function.start);
            rows.extend(code.take_while(|i| i.address < function.end).map_while(|i| {
                let height = described_height(program.rule_at(i.address.max(row.start))?)?;
                Some(program.counted(i.address..i.next_ip(), rule(height)))
            }));
        }
    }
    rows
}

/// Corrects CFI that names another register as the return address column, as glibc's `rawmemchr`
/// does. That applies to the whole function, but is true only once the link register has been
/// copied there.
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

/// Returns the instructions at which a function that uses `__builtin_eh_return` stores the
/// handler's address over its own return address. Such a function is recognised by saving x0 to x3.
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

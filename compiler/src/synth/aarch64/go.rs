//! Go's frames on aarch64.
//!
//! A frame has the return address at the stack pointer, and the caller's frame pointer below that.

use std::ops::Range;

use ehbpf_gopclntab::GoFunction;

use super::Aarch64;
use super::decode::{instruction_at, instructions};
use super::instruction::{Formula, Instruction, LENGTH, Operand, Operation, Transfer};
use super::step::{Interpreter, MORESTACK_LINK};
use crate::arch::aarch64::{SP, X29, X30};
use crate::expression::Expression;
use crate::rule::{Cfa, Frame, Register, RegisterRule};
use crate::synth::analysis::epilogue::SymbolicState;
use crate::synth::analysis::instruction_set::{Flow, Instruction as _};
use crate::synth::go::{GoConventions, RuntimeRole};
use crate::synth::program::Program;

/// How far Go's signal handler lowers the stack pointer, to save the link register, when it injects
/// a call.
const INJECTED_BYTES: i64 = 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Shape {
    /// The return address is in the link register, and the frame has this many bytes.
    Leaf(i64),
    CallsMorestack,
    Framed {
        height: i64,
        has_saved_fp: bool,
    },
}

impl GoConventions for Aarch64 {
    type Shape = Shape;

    const MORESTACK_LINK: Option<Register> = Some(MORESTACK_LINK);

    fn shapes(program: &Program, function: &GoFunction, mut visit: impl FnMut(Range<u64>, Shape)) {
        // Assembly may keep its return address anywhere, so its stack heights aren't enough.
        if function.is_assembly() {
            return;
        }
        let mut has_saved_link = false;
        for (range, height) in function.stack_heights() {
            has_saved_link = has_saved_link || (height > 0 && ends_prologue(program, range.start));
            match height {
                _ if height < 0 || !program.spend(1) => return,
                0 => frameless(program, range, &mut visit),
                _ if has_saved_link => framed(program, range, height.into(), &mut visit),
                _ => {}
            }
        }
    }

    fn frame(shape: Shape) -> Frame {
        let in_register =
            |height, link| Frame::new(Cfa::Offset(SP, height), RegisterRule::Register(link));
        match shape {
            Shape::Leaf(height) => in_register(height, X30),
            Shape::CallsMorestack => in_register(0, MORESTACK_LINK),
            Shape::Framed { height, has_saved_fp } => {
                let frame = Frame::new(Cfa::Offset(SP, height), RegisterRule::AtCfa(-height));
                if has_saved_fp { frame.with(X29, RegisterRule::AtCfa(-height - 8)) } else { frame }
            }
        }
    }

    fn adapt(frame: &mut Frame, kind: RuntimeRole) {
        match (kind, &mut frame.cfa) {
            (RuntimeRole::Injected, Cfa::Offset(_, offset)) => {
                *offset = offset.wrapping_add(INJECTED_BYTES);
                let saved = frame.registers.iter_mut().map(|(_, rule)| rule);
                for rule in saved.chain([&mut frame.return_address]) {
                    if let RegisterRule::AtCfa(offset) = rule {
                        *offset = offset.wrapping_sub(INJECTED_BYTES);
                    }
                }
                *frame = frame.clone().with(X30, RegisterRule::AtCfa(-INJECTED_BYTES));
                frame.signal = true;
            }
            (RuntimeRole::GrowsStack, _) => {
                *frame = frame.clone().with(MORESTACK_LINK, RegisterRule::Register(MORESTACK_LINK));
            }
            _ => {}
        }
    }

    fn go_interpreter() -> Interpreter {
        Interpreter { is_go: true }
    }

    fn step_symbols(symbols: &mut SymbolicState, instruction: &Instruction) {
        super::epilogue::step(symbols, instruction);
    }

    fn jump_register(jump: &Instruction) -> Option<Register> {
        if let Operation::JumpTo(target) = jump.operation { Some(target) } else { None }
    }

    fn resumption(program: &Program, pc: u64) -> Option<Frame> {
        let (symbols, exit) = SymbolicState::at_exit::<Self>(program, pc, Self::step_symbols)?;
        let target = Self::jump_register(&exit)?;
        let value =
            |register| Some(RegisterRule::Value(Expression(symbols.get(register)?.into_ops())));
        let frame = Frame::new(symbols.get(SP)?.into_cfa(), value(target)?);
        Some(frame.with(X29, value(X29)?).with(X30, value(X30)?))
    }
}

/// Returns whether the code before `address` has stored the link register at the current stack
/// pointer.
fn ends_prologue(program: &Program, address: u64) -> bool {
    let back = |count| instruction_at(program, address.wrapping_sub(count * LENGTH));
    let Some(last) = back(1).filter(|last| last.writes_to(SP)) else { return false };
    // A large frame is written first through another register, which is then copied to sp.
    let (store, top) = last.copies().map_or((Some(last), SP), |top| (back(2), top));
    match store.map(|store| store.operation) {
        Some(Operation::Store(store @ Transfer { offset: Operand::Immediate(offset), .. })) => {
            let at_top = i64::from(store.writeback) - offset;
            store.base == top && store.parts().any(|part| part == (at_top, Some(X30)))
        }
        _ => false,
    }
}

/// Visits the shapes of code with no frame, which can call only `morestack`.
fn frameless(program: &Program, range: Range<u64>, visit: &mut impl FnMut(Range<u64>, Shape)) {
    let mut start = range.start;
    let mut has_copied_link = false;
    for instruction in instructions(program, start).take_while(|i| i.address < range.end) {
        if instruction.flow() == Flow::Call {
            visit(start..instruction.address, Shape::Leaf(0));
            start = instruction.next_ip();
            if has_copied_link {
                visit(instruction.address..start, Shape::CallsMorestack);
            }
        }
        has_copied_link =
            instruction.writes_to(MORESTACK_LINK) && instruction.copies() == Some(X30);
    }
    visit(start..range.end, Shape::Leaf(0));
}

fn framed(
    program: &Program,
    mut range: Range<u64>,
    height: i64,
    visit: &mut impl FnMut(Range<u64>, Shape),
) {
    let at = |address| instruction_at(program, address).filter(|_| range.contains(&address));
    let [first, second_last, last] =
        [range.start, range.end.wrapping_sub(2 * LENGTH), range.end.wrapping_sub(LENGTH)].map(at);
    // A small frame's prologue allocates the frame before it saves the frame pointer.
    if let Some(Operation::Store(Transfer { registers: [Some(X29), None], base: SP, .. })) =
        first.map(|first| first.operation)
    {
        visit(range.start..range.start + LENGTH, Shape::Framed { height, has_saved_fp: false });
        range.start += LENGTH;
    }
    // Older Go releases free a large frame in two steps, and the table shows only the second.
    let freed = |instruction: Option<Instruction>| match instruction
        .filter(|i| i.writes_to(SP))?
        .formula()?
    {
        Formula::Add(SP, Operand::Immediate(bytes)) => Some(bytes),
        _ => None,
    };
    let rest = freed(second_last).and(freed(last));
    let end = range.end - if rest.is_some() { LENGTH } else { 0 };
    visit(range.start..end, Shape::Framed { height, has_saved_fp: true });
    if let Some(rest) = rest {
        visit(end..range.end, Shape::Leaf(rest));
    }
}

//! Go's frames on x86-64.

use std::ops::Range;

use ehbpf_gopclntab::GoFunction;
use iced_x86::{Instruction, Mnemonic, OpKind};

use super::decode::{Instructions, general};
use super::{X86_64, epilogue};
use crate::arch::x86_64::{RBP, RSP};
use crate::expression::{Expression, Op};
use crate::rule::{Cfa, Frame, Register, RegisterRule};
use crate::synth::analysis::epilogue::SymbolicState;
use crate::synth::analysis::instruction_set::{Instruction as _, InstructionSet};
use crate::synth::analysis::layout::plus;
use crate::synth::go::{GoConventions, RuntimeRole};
use crate::synth::program::Program;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    height: i32,
    has_saved_rbp: bool,
}

impl GoConventions for X86_64 {
    type Shape = Shape;

    fn shapes(program: &Program, function: &GoFunction, mut visit: impl FnMut(Range<u64>, Shape)) {
        let mut has_frame = false;
        for (mut range, height) in function.stack_heights() {
            if height < 0 || !program.spend(1) {
                return;
            }
            // Up to Go 1.20, a prologue allocates the frame before it saves rbp.
            if !has_frame && height > 0 {
                let first = Instructions::at(program, range.start).next();
                if let Some(save) = first.filter(saves_frame_pointer) {
                    let end = save.next_ip().min(range.end);
                    visit(range.start..end, Shape { height, has_saved_rbp: false });
                    range.start = end;
                }
                has_frame = true;
            }
            visit(range, Shape { height, has_saved_rbp: height > 0 && !function.is_assembly() });
        }
    }

    fn frame(shape: Shape) -> Frame {
        let cfa = Cfa::Offset(RSP, i64::from(shape.height) + i64::from(Self::ENTRY_HEIGHT));
        let frame = Frame::new(cfa, RegisterRule::AtCfa(-8));
        match shape.has_saved_rbp {
            true => frame.with(RBP, RegisterRule::AtCfa(-16)),
            false => frame,
        }
    }

    fn adapt(frame: &mut Frame, kind: RuntimeRole) {
        frame.signal |= kind == RuntimeRole::Injected;
    }

    fn step_symbols(symbols: &mut SymbolicState, instruction: &Instruction) {
        epilogue::step(symbols, instruction);
    }

    fn jump_register(jump: &Instruction) -> Option<Register> {
        general(jump.op0_register())
    }

    /// The code ends with `mov r, [r+offset]; jmp r`, and is already on the goroutine's stack.
    fn resumption(program: &Program, pc: u64) -> Option<Frame> {
        const MAX_INSTRUCTIONS: usize = 16;
        let mut load = None;
        let mut instructions = Instructions::at(program, pc).take(MAX_INSTRUCTIONS);
        let jump = instructions.find(|instruction| {
            let is_last = !instruction.falls_through();
            load = if is_last { load } else { Some(*instruction) };
            is_last
        })?;
        let target = Self::jump_register(&jump)?;
        let pc = match load {
            None => RegisterRule::Register(target),
            Some(load) if load.op1_kind() == OpKind::Memory => {
                let base = Op::Register(general(load.memory_base())?);
                RegisterRule::At(Expression(plus(base, load.memory_displacement64() as i64)))
            }
            Some(_) => return None,
        };
        Some(Frame::new(Cfa::Offset(RSP, 0), pc))
    }
}

fn saves_frame_pointer(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Mov
        && instruction.memory_base() == iced_x86::Register::RSP
        && instruction.op1_register() == iced_x86::Register::RBP
}

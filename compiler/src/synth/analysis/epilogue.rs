//! Finds the caller of code that runs on another stack, by working out how it will switch back.
//!
//! The instructions up to the next exit are executed symbolically. The registers at the exit are
//! then expressions over the current registers and memory, with whatever struct offsets the code
//! uses.

use super::instruction_set::{Flow, Instruction, InstructionSet};
use crate::expression::{BinaryOp, Expression, Op};
use crate::rule::{Cfa, Register};
use crate::synth::program::Program;

const MAX_INSTRUCTIONS: usize = 64;
const MAX_TERM_OPS: usize = 32;

/// The value of `ops`, or zero if there are none, plus `offset`.
#[derive(Clone, PartialEq, Eq)]
pub struct Term {
    ops: Vec<Op>,
    offset: i64,
}

impl Term {
    pub fn new(ops: &[Op], offset: i64) -> Self {
        let ops = ops.to_vec();
        Self { ops, offset }
    }

    pub fn into_ops(mut self) -> Vec<Op> {
        match (self.ops.is_empty(), self.offset) {
            (true, offset) => self.ops.push(Op::Const(offset)),
            (false, 0) => {}
            (false, offset) => self.ops.extend([Op::Const(offset), Op::Binary(BinaryOp::Add)]),
        }
        self.ops
    }

    pub fn into_cfa(self) -> Cfa {
        match self.ops[..] {
            [Op::Register(register)] => Cfa::Offset(register, self.offset),
            _ => Cfa::Expression(Expression(self.into_ops())),
        }
    }

    /// If the term is a loaded word plus an offset, returns the expression for the word's address.
    pub fn loaded_from(mut self) -> Option<Vec<Op>> {
        self.ops.pop_if(|last| *last == Op::Load(8)).map(|_| self.ops)
    }

    pub fn plus(self, addend: i64) -> Self {
        let offset = self.offset.wrapping_add(addend);
        Self { offset, ..self }
    }

    pub fn combine(self, op: BinaryOp, other: Self) -> Option<Self> {
        Some(match op {
            BinaryOp::Add if other.ops.is_empty() => self.plus(other.offset),
            BinaryOp::Sub if other.ops.is_empty() => self.plus(other.offset.wrapping_neg()),
            _ if self.ops.len() + other.ops.len() > MAX_TERM_OPS => return None,
            _ => Self::new(&[self.into_ops(), other.into_ops(), vec![Op::Binary(op)]].concat(), 0),
        })
    }
}

/// The registers and memory, as expressions over their values at the start.
pub struct SymbolicState {
    registers: Vec<Option<Term>>,
    /// The stores so far. Addresses with different expressions are assumed not to alias.
    stores: Vec<(Term, Option<Term>)>,
}

impl SymbolicState {
    /// Executes from `pc` up to a return or an indirect jump. Returns the state there, and that
    /// instruction.
    pub fn at_exit<S: InstructionSet>(
        program: &Program,
        pc: u64,
        mut step: impl FnMut(&mut Self, &S::Instruction),
    ) -> Option<(Self, S::Instruction)> {
        let numbers = 0..S::UNKNOWN.as_ref().len() as u8;
        let registers = numbers.map(|number| Some(Term::new(&[Op::Register(Register(number))], 0)));
        let mut symbols = Self { registers: registers.collect(), stores: Vec::new() };
        let mut instructions = S::instructions(program, pc);
        for _ in 0..MAX_INSTRUCTIONS {
            let instruction = instructions.next()?;
            match instruction.flow() {
                Flow::Return | Flow::IndirectJump => return Some((symbols, instruction)),
                Flow::Jump => instructions = S::instructions(program, instruction.target()?),
                Flow::Trap => return None,
                Flow::Next | Flow::Call => step(&mut symbols, &instruction),
            }
        }
        None
    }

    pub fn get(&self, register: Register) -> Option<Term> {
        self.registers[usize::from(register.0)].clone()
    }

    pub fn set(&mut self, register: Register, value: Option<Term>) {
        self.registers[usize::from(register.0)] = value;
    }

    pub fn load(&self, address: Term) -> Option<Term> {
        match self.stores.iter().rfind(|(place, _)| *place == address) {
            Some((_, value)) => value.clone(),
            None => Some(Term::new(&[address.into_ops(), vec![Op::Load(8)]].concat(), 0)),
        }
    }

    pub fn store(&mut self, address: Term, value: Option<Term>) {
        self.stores.push((address, value));
    }
}

//! The effect of one instruction on [`SymbolicState`].

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind};

use super::decode::{fixed_operand, general};
use crate::arch::x86_64::{FS_BASE, RIP, RSP};
use crate::expression::{BinaryOp, Op};
use crate::rule::Register;
use crate::synth::analysis::epilogue::{SymbolicState, Term};

pub fn step(symbols: &mut SymbolicState, instruction: &Instruction) {
    let binary = |op| read(symbols, instruction, 0)?.combine(op, read(symbols, instruction, 1)?);
    let result = match instruction.mnemonic() {
        Mnemonic::Call => {
            let others = (0..RIP.0).map(Register).filter(|&register| register != RSP);
            return others.for_each(|register| symbols.set(register, None));
        }
        Mnemonic::Mov => read(symbols, instruction, 1),
        Mnemonic::Lea => address(symbols, instruction),
        Mnemonic::Add => binary(BinaryOp::Add),
        Mnemonic::Sub => binary(BinaryOp::Sub),
        Mnemonic::And => binary(BinaryOp::And),
        Mnemonic::Pop => {
            symbols.set(RSP, symbols.get(RSP).map(|top| top.plus(8)));
            None
        }
        _ => {
            for used in InstructionInfoFactory::new().info(instruction).used_registers() {
                let is_read = matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
                if let Some(register) = general(used.register()).filter(|_| !is_read) {
                    symbols.set(register, None);
                }
            }
            return;
        }
    };
    let target = instruction.op0_register();
    if let Some(register) = general(target) {
        symbols.set(register, result.filter(|_| target.is_gpr64()));
    } else if let Some(address) = address(symbols, instruction) {
        let is_wide = instruction.memory_size().size() == 8;
        symbols.store(address, result.filter(|_| is_wide));
    }
}

fn read(symbols: &SymbolicState, instruction: &Instruction, operand: u32) -> Option<Term> {
    match instruction.op_kind(operand) {
        OpKind::Register => symbols.get(general(instruction.op_register(operand))?),
        OpKind::Memory => symbols.load(address(symbols, instruction)?),
        _ => Some(Term::new(&[], instruction.try_immediate(operand).ok()? as i64)),
    }
}

fn address(symbols: &SymbolicState, instruction: &Instruction) -> Option<Term> {
    if let Some(address) = fixed_operand(instruction) {
        return Some(Term::new(&[Op::Bias], address as i64));
    }
    if instruction.memory_index() != iced_x86::Register::None {
        return None;
    }
    let base = match general(instruction.memory_base()) {
        Some(register) => symbols.get(register)?,
        None => Term::new(&[], 0),
    };
    let address = base.plus(instruction.memory_displacement64() as i64);
    match instruction.segment_prefix() {
        iced_x86::Register::FS => {
            Term::new(&[Op::Register(FS_BASE)], 0).combine(BinaryOp::Add, address)
        }
        _ => Some(address),
    }
}

//! How much of each register an instruction reads and writes.

use iced_x86::{ConditionCode, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind};

use super::X86_64;
use super::decode::general;
use crate::arch::x86_64::{RBP, RSP};
use crate::synth::calls::widths::{Effect, Effects, Read, Write};
use crate::synth::program::Program;

impl Effects for X86_64 {
    fn effect(_: &Program, instruction: &Instruction) -> Effect {
        let (mut effect, mut factory) = (Effect::default(), InstructionInfoFactory::new());
        let write = write(instruction);
        for used in factory.info(instruction).used_registers() {
            let (Some(register), access) = (general(used.register()), used.access()) else {
                continue;
            };
            if !matches!(access, OpAccess::Write | OpAccess::CondWrite) {
                effect.reads.extend(read(instruction, used.register()).map(|how| (register, how)));
            }
            if !matches!(access, OpAccess::Read | OpAccess::CondRead) {
                let is_first = general(instruction.op0_register()) == Some(register);
                effect.writes.push((register, if is_first { write } else { Write::Other }));
            }
        }
        effect
    }
}

/// Classifies how an instruction reads a register. Returns `None` for a copy to another register,
/// which is tracked instead.
fn read(instruction: &Instruction, register: iced_x86::Register) -> Option<Read> {
    let is_address = [instruction.memory_base(), instruction.memory_index()].contains(&register);
    Some(match instruction.mnemonic() {
        _ if !register.is_gpr64() => Read::Half,
        Mnemonic::Lea if !instruction.op0_register().is_gpr64() => Read::Half,
        _ if is_address => Read::Whole,
        Mnemonic::Mov if instruction.op0_kind() == OpKind::Register => return None,
        Mnemonic::Mov | Mnemonic::Push | Mnemonic::Xchg | Mnemonic::Movq => Read::Passed,
        _ if instruction.condition_code() != ConditionCode::None => Read::Passed,
        _ => Read::Whole,
    })
}

/// Classifies what an instruction writes to its first operand, if that is a register.
fn write(instruction: &Instruction) -> Write {
    let (target, source) = (instruction.op0_register(), instruction.op1_register());
    let is_small = instruction.try_immediate(1).is_ok_and(|value| value < 1 << 31);
    // A load from the stack proves nothing: a narrower value may have been spilled as a whole
    // register.
    let is_from_stack = general(instruction.memory_base()).is_some_and(|r| r == RSP || r == RBP);
    match instruction.mnemonic() {
        _ if target.is_gpr8() && instruction.condition_code() != ConditionCode::None => {
            Write::Condition
        }
        _ if target.is_gpr8() || target.is_gpr16() => Write::Other,
        Mnemonic::Movzx => Write::Small,
        Mnemonic::Xor | Mnemonic::Sub if target == source => Write::Small,
        Mnemonic::Mov | Mnemonic::And if is_small => Write::Small,
        _ if !target.is_gpr64() => Write::Other,
        Mnemonic::Mov if is_from_stack => Write::Other,
        Mnemonic::Mov => general(source).map_or(Write::Whole, Write::Copy),
        Mnemonic::Pop | Mnemonic::Xchg | Mnemonic::Movq => Write::Other,
        _ => Write::Whole,
    }
}

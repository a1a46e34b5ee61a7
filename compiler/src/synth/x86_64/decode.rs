//! Decoding, and the few classes of instruction that several passes care about.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};

use crate::arch::x86_64::*;
use crate::rule::Register;
use crate::synth::analysis::instruction_set::{self, Flow};
use crate::synth::program::Program;

const MAX_INSTRUCTION_LENGTH: usize = 15;

/// An iterator over the instructions from an address on. It ends at an invalid one, or when the
/// work budget is spent.
pub struct Instructions<'a> {
    program: &'a Program<'a>,
    decoder: Decoder<'a>,
}

impl<'a> Instructions<'a> {
    pub fn at(program: &'a Program<'a>, address: u64) -> Self {
        let decoder =
            Decoder::with_ip(64, program.memory.code(address), address, DecoderOptions::NONE);
        Self { program, decoder }
    }
}

impl Iterator for Instructions<'_> {
    type Item = Instruction;

    fn next(&mut self) -> Option<Instruction> {
        if self.decoder.max_position() - self.decoder.position() < MAX_INSTRUCTION_LENGTH {
            *self = Self::at(self.program, self.decoder.ip());
        }
        let instruction = self.program.spend(1).then(|| self.decoder.decode())?;
        (!instruction.is_invalid()).then_some(instruction)
    }
}

/// Returns the general register that `register` is part of.
pub fn general(register: iced_x86::Register) -> Option<Register> {
    const BY_ENCODING: [Register; 16] =
        [RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11, R12, R13, R14, R15];
    register.is_gpr().then(|| BY_ENCODING[register.full_register().number()])
}

/// Returns the address of a `[rip+x]` memory operand. For a branch, that is a GOT slot.
pub fn fixed_operand(instruction: &Instruction) -> Option<u64> {
    instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address())
}

impl instruction_set::Instruction for Instruction {
    fn ip(&self) -> u64 {
        self.ip()
    }

    fn next_ip(&self) -> u64 {
        self.next_ip()
    }

    fn flow(&self) -> Flow {
        match (self.mnemonic(), self.flow_control()) {
            (Mnemonic::Call, _) => Flow::Call,
            (Mnemonic::Hlt | Mnemonic::Int3, _) | (_, FlowControl::Exception) => Flow::Trap,
            (Mnemonic::Int, _) if self.immediate8() == 3 => Flow::Trap,
            (_, FlowControl::Return) => Flow::Return,
            (_, FlowControl::UnconditionalBranch) => Flow::Jump,
            (_, FlowControl::IndirectBranch) => Flow::IndirectJump,
            _ => Flow::Next,
        }
    }

    fn target(&self) -> Option<u64> {
        (self.op0_kind() == OpKind::NearBranch64).then(|| self.near_branch64())
    }

    fn is_nop(&self) -> bool {
        self.mnemonic() == Mnemonic::Nop
    }

    fn is_system_call(&self) -> bool {
        self.mnemonic() == Mnemonic::Syscall
    }

    fn is_implausible(&self) -> bool {
        use Mnemonic::*;
        let is_zeros = self.code() == iced_x86::Code::Add_rm8_r8
            && self.memory_base() == iced_x86::Register::RAX
            && self.op1_register() == iced_x86::Register::AL;
        is_zeros
            || (self.is_privileged() && self.mnemonic() != Hlt)
            || matches!(self.mnemonic(), Retf | Iret | Iretd | Int1)
            || self.is_jmp_far_indirect()
            || self.is_call_far_indirect()
    }

    fn address_base(&self) -> Option<Register> {
        general(self.memory_base())
    }

    /// Old glibc jumps over a `lock` prefix.
    fn has_optional_prefix(&self) -> bool {
        self.has_lock_prefix()
    }
}

//! Probes on x86-64: USDT operands in AT&T syntax, calling conventions, and instruction decoding.

use anyhow::{Context, Result, bail, ensure};
use ehbpf_compiler::Arch;
use ehbpf_compiler::Register;
use ehbpf_compiler::arch::x86_64::*;
use ehbpf_runtime::layout::{Argument, ContextField};
use ehbpf_runtime::usdt::register_offset;
use iced_x86::{Decoder, DecoderOptions, EncodingKind, Instruction, OpKind};

use super::arguments::SymbolContext;
use super::machine::{CodeReference, Convention, ProbeInstructionSet};

pub const INSTRUCTION_SET: ProbeInstructionSet = ProbeInstructionSet {
    operand,
    convention: CONVENTION,
    references,
    starts_instruction,
    first_probeable,
    after_stack_check,
};

const CONVENTION: Convention = Convention {
    arguments: "%rdi %rsi %rdx %rcx %r8 %r9 8(%rsp) 16(%rsp) 24(%rsp) 32(%rsp) 40(%rsp) 48(%rsp)",
    go_arguments: "%rax %rbx %rcx %rdi %rsi %r8 %r9 %r10 %r11",
    result: "-8@%rax",
};

/// Each register's names for its low 8, 4, 2 and 1 bytes, and for its second byte.
const NAMES: [(Register, &str); 17] = [
    (RAX, "rax eax ax al ah"),
    (RBX, "rbx ebx bx bl bh"),
    (RCX, "rcx ecx cx cl ch"),
    (RDX, "rdx edx dx dl dh"),
    (RSI, "rsi esi si sil"),
    (RDI, "rdi edi di dil"),
    (RBP, "rbp ebp bp bpl"),
    (RSP, "rsp esp sp spl"),
    (R8, "r8 r8d r8w r8b"),
    (R9, "r9 r9d r9w r9b"),
    (R10, "r10 r10d r10w r10b"),
    (R11, "r11 r11d r11w r11b"),
    (R12, "r12 r12d r12w r12b"),
    (R13, "r13 r13d r13w r13b"),
    (R14, "r14 r14d r14w r14b"),
    (R15, "r15 r15d r15w r15b"),
    (RIP, "rip"),
];

fn register(text: &str) -> Result<ContextField> {
    let name = text.trim().strip_prefix('%');
    let found = NAMES.iter().find_map(|&(register, names)| {
        let part = names.split(' ').position(|known| Some(known) == name)?;
        let offset = register_offset(Arch::X86_64, register) + u16::from(part == 4);
        Some(ContextField::new(offset, [8, 4, 2, 1, 1][part]))
    });
    found.with_context(|| format!("{text} is not a general register"))
}

/// Parses `$CONSTANT`, `%REGISTER` or `DISPLACEMENT(%BASE,%INDEX,SCALE)`.
fn operand(text: &str, symbols: &SymbolContext<'_>) -> Result<Argument> {
    ensure!(!text.contains(':'), "thread-local memory can't be read");
    let mut argument = Argument::default();
    if text.starts_with('%') {
        return Ok(Argument { base: register(text)?, ..argument });
    }
    let sum = text.strip_prefix('$').unwrap_or(text);
    if sum == text {
        argument.place = Argument::USER_MEMORY;
    }
    let (sum, inside) = sum.strip_suffix(')').and_then(|s| s.rsplit_once('(')).unwrap_or((sum, ""));
    let mut parts = inside.splitn(3, ',').map(str::trim);
    for operand in [&mut argument.base, &mut argument.index] {
        if let Some(name) = parts.next().filter(|name| !name.is_empty()) {
            *operand = register(name)?;
        }
    }
    let Ok(scale @ (1u8 | 2 | 4 | 8)) = parts.next().unwrap_or("1").parse() else {
        bail!("its scale is not 1, 2, 4 or 8");
    };
    argument.shift = scale.ilog2() as u8;
    let (displacement, has_symbol) =
        if sum.is_empty() && !inside.is_empty() { (0, false) } else { symbols.sum(sum)? };
    argument.displacement = displacement;

    let pc = register("%rip")?;
    if argument.base == pc || has_symbol && !symbols.is_fixed {
        let has_room = argument.base == pc || argument.base == ContextField::default();
        ensure!(has_symbol && has_room, "its address depends on where the file is loaded");
        (argument.base, argument.displacement) = (pc, displacement.wrapping_sub(symbols.pc));
    }
    Ok(argument)
}

fn decode(code: &[u8], start: u64) -> impl Iterator<Item = Instruction> {
    let instructions = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter();
    instructions.take_while(|instruction| !instruction.is_invalid())
}

fn references(code: &[u8], start: u64) -> Vec<CodeReference> {
    use iced_x86::Mnemonic::{Lea, Mov};
    let reference = |instruction: Instruction| match instruction.mnemonic() {
        _ if instruction.op0_kind() == OpKind::NearBranch64 => {
            Some(CodeReference::Branch(instruction.near_branch64()))
        }
        Lea if instruction.is_ip_rel_memory_operand() => {
            Some(CodeReference::Address(instruction.ip_rel_memory_address()))
        }
        _ if instruction.is_ip_rel_memory_operand() => {
            Some(CodeReference::Load(instruction.ip_rel_memory_address()))
        }
        Mov => instruction.try_immediate(1).ok().map(CodeReference::Address),
        _ => None,
    };
    decode(code, start).filter_map(reference).collect()
}

fn starts_instruction(code: &[u8], start: u64, address: u64) -> bool {
    decode(code, start).any(|instruction| instruction.ip() == address)
}

/// Returns the first instruction that the kernel can probe. The kernel refuses one with a `lock`
/// prefix or a legacy segment prefix, as `notrack` and padding have. It mistakes a VEX or EVEX
/// instruction for the legacy one with the same opcode, and so refuses it or runs it wrongly.
fn first_probeable(code: &[u8], start: u64) -> Option<u64> {
    use iced_x86::Register::{CS, DS, ES, SS};
    for instruction in decode(code, start) {
        let has_old_segment = matches!(instruction.segment_prefix(), CS | DS | ES | SS);
        let is_awkward = instruction.has_lock_prefix()
            || has_old_segment
            || instruction.encoding() != EncodingKind::Legacy && !is_safe_vex(&instruction);
        if !is_awkward {
            return Some(instruction.ip());
        }
        // Any instruction may have a segment prefix, even a jump or a push, so only a `nop` is safe
        // to skip.
        let may_change_registers = match has_old_segment {
            true => instruction.mnemonic() != iced_x86::Mnemonic::Nop,
            false => instruction.op0_register().is_gpr(),
        };
        if may_change_registers {
            return None;
        }
    }
    None
}

/// Returns the address after a Go function's stack check. The check ends in
/// `cmp %rsp or %r12, GUARD(%r14); jbe`, and writes no register but r12.
fn after_stack_check(code: &[u8], start: u64) -> Option<u64> {
    use iced_x86::Mnemonic::{Cmp, Jb, Jbe};
    use iced_x86::Register::{R12, R14};
    let is_guard = |i: &Instruction| i.mnemonic() == Cmp && i.memory_base() == R14;
    let is_before =
        |i: &Instruction| !is_guard(i) && (i.op0_register() == R12 || i.mnemonic() == Jb);
    let mut rest = decode(code, start).skip_while(is_before);
    rest.next().filter(is_guard)?;
    rest.next().filter(|branch| branch.mnemonic() == Jbe).map(|branch| branch.next_ip())
}

/// Returns whether the kernel can probe this VEX instruction. BMI instructions have opcodes that it
/// single-steps unchanged.
fn is_safe_vex(instruction: &Instruction) -> bool {
    use iced_x86::Mnemonic::*;
    let is_bmi = matches!(
        instruction.mnemonic(),
        Andn | Bextr | Blsi | Blsmsk | Blsr | Bzhi | Mulx | Pdep | Pext | Rorx | Sarx | Shlx | Shrx
    );
    is_bmi && !instruction.is_ip_rel_memory_operand()
}

//! Probes on aarch64: USDT operands, calling conventions, and instruction decoding.

use anyhow::{Context, Result, bail, ensure};
use ehbpf_compiler::Arch;
use ehbpf_runtime::layout::{Argument, ContextField};

use super::arguments::SymbolContext;
use super::machine::{CodeReference, Convention, ProbeInstructionSet};

const INSTRUCTION_BYTES: u64 = 1 << Arch::Aarch64.instruction_shift();
/// `adrp` gives the address of a page of this size, and `:lo12:` the offset in it.
const PAGE_MASK: u64 = 0xfff;
/// `struct pt_regs` starts with x0 to x30, and then has sp.
const SP: u16 = 31;

pub const INSTRUCTION_SET: ProbeInstructionSet = ProbeInstructionSet {
    operand,
    convention: CONVENTION,
    references,
    starts_instruction: |_, _, address| address.is_multiple_of(INSTRUCTION_BYTES),
    first_probeable,
    after_stack_check,
};

const CONVENTION: Convention = Convention {
    arguments: "x0 x1 x2 x3 x4 x5 x6 x7 [sp] [sp, 8] [sp, 16] [sp, 24]",
    go_arguments: "x0 x1 x2 x3 x4 x5 x6 x7 x8 x9 x10 x11",
    result: "-8@x0",
};

fn register(name: &str) -> Option<ContextField> {
    let (number, bytes) = match name {
        "xzr" | "wzr" => return Some(ContextField::default()),
        "sp" => (SP, 8),
        "fp" => (29, 8),
        "lr" => (30, 8),
        _ => {
            let number = name.strip_prefix(['x', 'w'])?.parse().ok().filter(|&n| n < SP)?;
            (number, if name.starts_with('x') { 8 } else { 4 })
        }
    };
    Some(ContextField::new(8 * number, bytes))
}

/// Parses `CONSTANT`, `REGISTER`, `[BASE, OFFSET]` or `[BASE, INDEX, EXTENSION SHIFT]`.
fn operand(text: &str, symbols: &SymbolContext<'_>) -> Result<Argument> {
    let mut argument = Argument::default();
    let Some(inside) = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')) else {
        match register(text) {
            Some(register) => argument.base = register,
            None => argument.displacement = immediate(text, symbols)?,
        }
        return Ok(argument);
    };
    argument.place = Argument::USER_MEMORY;
    let mut parts = inside.splitn(3, ',').map(str::trim);
    argument.base = parts.next().and_then(register).context("its base is not a register")?;
    let offset = parts.next().unwrap_or("0");
    match register(offset) {
        Some(register) => argument.index = register,
        None => argument.displacement = immediate(offset, symbols)?,
    }
    if let Some(extension) = parts.next() {
        let (kind, shift) = extension.split_once(' ').unwrap_or((extension, "0"));
        let (Ok(shift @ 0..=4), "lsl" | "uxtw" | "sxtw" | "sxtx") =
            (shift.trim_start_matches([' ', '#']).parse(), kind)
        else {
            bail!("'{extension}' is not an extension of an index");
        };
        (argument.shift, argument.index.is_signed) = (shift, kind.starts_with('s').into());
    }
    Ok(argument)
}

fn immediate(text: &str, symbols: &SymbolContext<'_>) -> Result<u64> {
    let text = text.trim_start_matches('#');
    if let Some(sum) = text.strip_prefix(":lo12:") {
        return Ok(symbols.sum(sum)?.0 & PAGE_MASK);
    }
    let is_number = text.starts_with(|c: char| c == '-' || c.is_ascii_digit());
    ensure!(is_number, "{text} is not a general register");
    let (value, has_symbol) = symbols.sum(text)?;
    ensure!(!has_symbol || symbols.is_fixed, "its address depends on where the file is loaded");
    Ok(value)
}

fn references(code: &[u8], start: u64) -> Vec<CodeReference> {
    let mut pages = [None::<u64>; 32];
    let mut found = Vec::new();
    for (index, &word) in code.as_chunks().0.iter().enumerate() {
        let pc = start.wrapping_add(INSTRUCTION_BYTES * index as u64);
        let word = u64::from(u32::from_le_bytes(word));
        let bits = |low: u32, count: u32| (word >> low) & ((1 << count) - 1);
        let signed = |value: u64, count: u32| ((value << (64 - count)) as i64) >> (64 - count);
        let relative = signed(bits(5, 19) << 2 | bits(29, 2), 21);
        let base = pages[bits(5, 5) as usize];
        match word {
            // adrp
            _ if word & 0x9f00_0000 == 0x9000_0000 => {
                pages[bits(0, 5) as usize] =
                    Some((pc & !PAGE_MASK).wrapping_add_signed(relative << 12));
            }
            // adr
            _ if word & 0x9f00_0000 == 0x1000_0000 => {
                found.push(CodeReference::Address(pc.wrapping_add_signed(relative)));
            }
            // add xd, xn, #offset
            _ if word & 0xffc0_0000 == 0x9100_0000 => {
                found.extend(base.map(|page| CodeReference::Address(page | bits(10, 12))));
            }
            // ldr xt, [xn, #offset]
            _ if word & 0xffc0_0000 == 0xf940_0000 => found
                .extend(base.map(|page| CodeReference::Load(page.wrapping_add(8 * bits(10, 12))))),
            // b, bl
            _ if word & 0x7c00_0000 == 0x1400_0000 => {
                found.push(CodeReference::Branch(
                    pc.wrapping_add_signed(signed(bits(0, 26), 26) << 2),
                ));
            }
            // b.cond, cbz, cbnz
            _ if word & 0xff00_0000 == 0x5400_0000 || word & 0x7e00_0000 == 0x3400_0000 => {
                found.push(CodeReference::Branch(
                    pc.wrapping_add_signed(signed(bits(5, 19), 19) << 2),
                ));
            }
            // tbz, tbnz
            _ if word & 0x7e00_0000 == 0x3600_0000 => {
                found.push(CodeReference::Branch(
                    pc.wrapping_add_signed(signed(bits(5, 14), 14) << 2),
                ));
            }
            _ => {}
        }
    }
    found
}

/// Returns the address after a Go function's stack check. The check runs from
/// `ldr x16, [x28, #GUARD]` to `b.ls`, and changes no argument.
fn after_stack_check(code: &[u8], start: u64) -> Option<u64> {
    const LONGEST: usize = 8;
    let words = code.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
    words.clone().next().filter(|word| word & 0xffc0_03ff == 0xf940_0390)?;
    let last = words.take(LONGEST).position(|word| word & 0xff00_001f == 0x5400_0009)?;
    Some(start.wrapping_add(INSTRUCTION_BYTES * (last as u64 + 1)))
}

/// What the kernel does with a probe on an instruction.
#[derive(PartialEq)]
enum Probed {
    Taken,
    /// The kernel refuses the probe, but the next instruction sees the same arguments, stack and
    /// return address.
    Next,
    Refused,
}

fn first_probeable(code: &[u8], start: u64) -> Option<u64> {
    let words = code.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
    let skipped = words.clone().take_while(|&word| probed(word) == Probed::Next).count();
    let mut rest = words.skip(skipped);
    let is_safe = !is_in_exclusive_pair(rest.clone()) && probed(rest.next()?) == Probed::Taken;
    is_safe.then(|| start.wrapping_add(INSTRUCTION_BYTES * skipped as u64))
}

fn probed(word: u32) -> Probed {
    let is = |pattern: u32, mask: u32| word & mask == pattern;
    if is(0xd503_201f, 0xffff_f01f) {
        match word >> 5 & 0x7f {
            // nop, xpaclri, the hints that sign, and bti
            0 | 7 | 8 | 10 | 24..=27 | 32 | 34 | 36 | 38 => Probed::Taken,
            // The hints that authenticate x30.
            28..=31 => Probed::Refused,
            _ => Probed::Next,
        }
    } else if is(0x1800_0000, 0x3b00_0000) {
        // A load of a literal. It is harmless in x12 to x17, which hold no argument that we read in
        // any convention.
        let is_vector_or_prefetch = is(1 << 26, 1 << 26) || is(3 << 30, 3 << 30);
        let is_harmless = is_vector_or_prefetch || (12..=17).contains(&(word & 0x1f));
        if is_harmless { Probed::Next } else { Probed::Refused }
    } else if is(0xd510_0000, 0xfff0_0000) || is(0xd500_401f, 0xfff8_f01f) {
        // msr
        Probed::Next
    } else if is_exclusive(word)
        // svc, brk and the other instructions that raise an exception
        || is(0xd400_0000, 0xff00_0000)
        // A branch or a return that authenticates.
        || is(0xd600_0800, 0xfe00_0800)
        // One instruction of a `cpy` or `set` sequence.
        || is(0x1900_0400, 0x3b20_0c00)
    {
        Probed::Refused
    } else {
        Probed::Taken
    }
}

/// Returns whether this is an exclusive load or store, such as `ldxr` or `stxr`. The kernel counts
/// `casp` as one too.
fn is_exclusive(word: u32) -> bool {
    word & 0x3f80_0000 == 0x0800_0000
}

/// Returns whether the code starts between an exclusive load and its store. The kernel accepts a
/// probe there, but the trap makes the store fail, and the target then retries for ever.
fn is_in_exclusive_pair(code: impl Iterator<Item = u32>) -> bool {
    /// Arm guarantees forward progress only for a pair within 128 bytes.
    const MAX_INSTRUCTIONS: usize = 32;
    const LOADS: u32 = 1 << 22;
    let is_casp = |word: u32| word & 0xbfa0_7c00 == 0x0820_7c00;
    let leaves = |word: u32| word & 0x7c00_0000 == 0x1400_0000 || word & 0xfe00_0000 == 0xd600_0000;
    code.take(MAX_INSTRUCTIONS)
        .take_while(|&word| !leaves(word))
        .find(|&word| is_exclusive(word) && !is_casp(word))
        .is_some_and(|word| word & LOADS == 0)
}

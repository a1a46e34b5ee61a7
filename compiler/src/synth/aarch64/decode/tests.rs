//! Compares the decoder with objdump on random words.

use std::process::Command;

use super::super::instruction::{Formula, Operand, Transfer};
use super::*;
use crate::synth::analysis::instruction_set::Instruction as _;

const OBJDUMP: &str = "aarch64-linux-gnu-objdump";
/// The mnemonics of undefined encodings, and of instructions for kernels, devices and transactions.
const NOT_IN_PROGRAMS: [&str; 8] =
    [".inst", "hvc", "smc", "dcps", "sys", "ld64b", "st64b", "tcancel"];
const WORDS: usize = 200_000;

fn register(operand: &str) -> Option<Register> {
    match operand.trim_matches(['[', ']', '!']) {
        "sp" | "wsp" => Some(SP),
        name => name.strip_prefix(['x', 'w'])?.parse().ok().map(Register),
    }
}

fn number(operand: &str) -> Option<i64> {
    let text = operand.trim_matches(['#', ']', '!']);
    let hex = text.strip_prefix("0x").map(|digits| u64::from_str_radix(digits, 16));
    hex.map_or(text.parse().ok(), |value| Some(value.ok()? as i64))
}

/// Returns the registers that an instruction writes, according to its disassembly.
fn written(mnemonic: &str, operands: &[&str]) -> u32 {
    let is = |prefixes: &str| prefixes.split(' ').any(|prefix| mnemonic.starts_with(prefix));
    let memory = operands.iter().position(|operand| operand.starts_with('['));
    let results = match mnemonic {
        _ if is("stxr stlxr stxp stlxp") => 0..1,
        _ if is("st cmp cmn tst ccm cb tb br blr ret msr prf rmif setf cterm pac aut xpac")
            && mnemonic != "pacga" =>
        {
            0..0
        }
        _ if is("ldp ldnp ldxp ldaxp casp") => 0..2,
        _ if is("ldadd ldclr ldeor ldset ldsm ldum swp") => 1..2,
        _ => 0..1,
    };
    let updated = operands.iter().enumerate().filter(|&(at, operand)| {
        let closing = at + operands[at..].iter().position(|o| o.contains(']')).unwrap_or(0);
        let is_base = memory == Some(at)
            && !is("cpy set")
            && (operands[closing].ends_with('!') || closing + 1 < operands.len());
        results.contains(&at) && memory != Some(at)
            || is_base
            || (is("cpy set") && operand.ends_with('!'))
    });
    let link = is("bl").then_some(X30);
    let registers = updated.filter_map(|(_, operand)| register(operand)).chain(link);
    registers.fold(0, |set, register| set | 1 << register.0)
}

/// Whether the numbers that we decode are those in the text.
fn has_same_numbers(instruction: &Instruction, operands: &[&str]) -> bool {
    let last = operands.iter().rev().find_map(|operand| number(operand));
    let is_shifted = operands.last().is_some_and(|operand| operand.starts_with("lsl"));
    let shifted = last.unwrap_or(0)
        << operands.last().and_then(|o| number(o.strip_prefix("lsl ")?)).unwrap_or(0);
    match instruction.operation {
        _ if instruction.target().is_some() => instruction.target() == last.map(|to| to as u64),
        Operation::Compute { formula, is_wide } => {
            let value = match formula {
                Formula::Address(value) | Formula::Constant(value) | Formula::And(_, value) => {
                    value
                }
                Formula::Add(_, Operand::Immediate(value))
                | Formula::Subtract(_, Operand::Immediate(value)) => value as u64,
                _ => return true,
            };
            let mask = if is_wide { u64::MAX } else { u32::MAX.into() };
            // objdump spells out a `movn` that it can't call `mov`.
            (value ^ shifted as u64) & mask == 0
                || (value ^ !shifted as u64) & mask == 0 && (is_shifted || !is_wide)
        }
        Operation::Load(transfer) | Operation::Store(transfer) => match transfer {
            Transfer { offset: Operand::Immediate(0), writeback, .. } => {
                last.unwrap_or(0) == writeback.into()
            }
            Transfer { offset: Operand::Immediate(offset), .. } => last == Some(offset),
            _ => true,
        },
        _ => true,
    }
}

#[test]
fn agrees_with_objdump() {
    let mut seed = 1u64;
    let words = Vec::from_iter((0..WORDS).map(|_| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
        (seed >> 32) as u32
    }));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())))
        .unwrap();
    let arguments = ["-Dz", "-bbinary", "-maarch64", "--no-show-raw-insn"];
    let Ok(output) = Command::new(OBJDUMP).args(arguments).arg(file.path()).output() else {
        return ehbpf_skip::skip(format_args!("{OBJDUMP} is not installed"));
    };
    let (mut compared, mut mistakes) = (0, Vec::new());
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        let Some((address, text)) = line.split_once(":\t") else { continue };
        let address = u64::from_str_radix(address.trim(), 16).unwrap();
        let text = text.split("//").next().unwrap().trim();
        let (mnemonic, operands) = text.split_once('\t').unwrap_or((text, ""));
        let operands = Vec::from_iter(operands.split(", "));
        let ours = decode(words[(address / LENGTH) as usize], address);
        if NOT_IN_PROGRAMS.iter().any(|prefix| mnemonic.starts_with(prefix)) {
            continue;
        }
        compared += 1;
        if ours.is_implausible()
            || ours.writes != written(mnemonic, &operands)
            || !has_same_numbers(&ours, &operands)
        {
            mistakes.push(format!("{text}: {ours:x?}"));
        }
    }
    assert!(compared > WORDS / 4);
    assert!(
        mistakes.is_empty(),
        "{} such as {:#?}",
        mistakes.len(),
        &mistakes[..mistakes.len().min(40)]
    );
}

//! Selects the wanted arguments of a probe, and parses the assembler notation that says where they
//! are.

use anyhow::{Context, Result, bail, ensure};
use ehbpf_compiler::Arch;
use ehbpf_runtime::layout::{Argument, MAX_ARGUMENTS, Spec};

use super::ProbeKind;
use super::machine::ProbeInstructionSet;
use super::weight::{WeightExpression, WeightValue};

/// Which arguments a [`Point`](super::Point)'s spec holds. With fewer arguments, more sites can
/// share one point.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Arguments {
    None,
    /// Only the weight, which becomes argument 0.
    Weight(WeightExpression),
    /// All of the arguments. At a return, argument 0 is the result.
    All,
}

impl Arguments {
    /// Refuses a weight that this kind of probe never has.
    pub(super) fn check(&self, kind: ProbeKind) -> Result<()> {
        let Self::Weight(weight) = self else { return Ok(()) };
        match (&weight.value, kind) {
            (WeightValue::Result, ProbeKind::Return) | (_, ProbeKind::Tracepoint) => Ok(()),
            (value, ProbeKind::Return) => {
                bail!("there is no {value} at a return; use --weight retval, or a uprobe")
            }
            (WeightValue::Result, _) => bail!("only a uretprobe has a retval"),
            (WeightValue::Field(name), _) => {
                bail!("only a tracepoint has fields such as '{name}'; use --weight argN")
            }
            (WeightValue::Argument(_), _) => Ok(()),
        }
    }

    /// Returns the spec that reads the wanted arguments among `all`.
    pub(super) fn select(&self, all: &[Argument]) -> Result<Option<Spec>> {
        let weight = match self {
            Self::None => return Ok(None),
            Self::All => return Ok(Some(Spec::new(all))),
            Self::Weight(weight) => weight,
        };
        let number = if let WeightValue::Argument(number) = weight.value { number } else { 0 };
        match (all.get(number), all.len()) {
            (Some(&argument), _) => Ok(Some(Spec::new(&[weight.retype(argument)]))),
            (None, 0) => bail!("it has no arguments"),
            (None, count) => bail!("it has no arg{number}; its last is arg{}", count - 1),
        }
    }
}

/// What is needed to resolve the symbols in an operand.
pub(super) struct SymbolContext<'a> {
    /// The ELF address of the probe.
    pub pc: u64,
    /// Whether the file is always loaded at its ELF addresses.
    pub is_fixed: bool,
    pub address_of: &'a dyn Fn(&str) -> Result<u64>,
}

impl SymbolContext<'_> {
    pub const NONE: SymbolContext<'static> =
        SymbolContext { pc: 0, is_fixed: true, address_of: &|name| bail!("no symbol '{name}'") };

    /// Evaluates a sum such as `8+table-0x10`. Returns its value, and whether that includes a
    /// symbol's ELF address.
    pub fn sum(&self, text: &str) -> Result<(u64, bool)> {
        let (mut total, mut has_symbol, mut rest) = (0u64, false, text.trim());
        ensure!(!rest.is_empty(), "a number is missing");
        while !rest.is_empty() {
            let is_negative = rest.starts_with('-');
            rest = rest.strip_prefix(['-', '+']).unwrap_or(rest);
            let (term, others) = rest.split_at(rest.find(['-', '+']).unwrap_or(rest.len()));
            let value = match term.trim() {
                term if term.starts_with(|c: char| c.is_ascii_digit()) || term.is_empty() => {
                    number(term).with_context(|| format!("'{term}' is not a number"))?
                }
                name => {
                    ensure!(!has_symbol && !is_negative, "it is not one symbol and an offset");
                    has_symbol = true;
                    (self.address_of)(name)?
                }
            };
            total = total.wrapping_add(if is_negative { value.wrapping_neg() } else { value });
            rest = others;
        }
        Ok((total, has_symbol))
    }
}

fn number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => u64::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }).ok(),
    }
}

/// Splits `-4@%edi 8@[sp, 16]` at the spaces outside brackets.
pub(super) fn split(text: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let is_gap = move |c: char| {
        is_inside = matches!(c, '(' | '[') || is_inside && !matches!(c, ')' | ']');
        c.is_whitespace() && !is_inside
    };
    // Old versions of `sdt.h` write a colon for no arguments.
    text.split(is_gap).filter(|word| !word.is_empty() && *word != ":")
}

/// Parses arguments of the form `SIZE@OPERAND`. A negative size means a signed value, and a size
/// that ends in `f` means a float.
pub(super) fn parse(text: &str, arch: Arch, symbols: &SymbolContext<'_>) -> Result<Vec<Argument>> {
    let words: Vec<&str> = split(text).take(MAX_ARGUMENTS + 1).collect();
    ensure!(words.len() <= MAX_ARGUMENTS, "there are more than {MAX_ARGUMENTS}");
    let parse_one = |word: &str| {
        let (size, operand) = word.split_once('@').unwrap_or(("8", word));
        let is_signed = size.starts_with('-') && !size.ends_with('f');
        let bytes = size.trim_start_matches('-').trim_end_matches('f').parse();
        let Ok(bytes @ (1 | 2 | 4 | 8)) = bytes else { bail!("its size is not 1, 2, 4 or 8") };
        Ok(Argument {
            bytes,
            is_signed: is_signed.into(),
            ..(ProbeInstructionSet::of(arch).operand)(operand, symbols)?
        })
    };
    words.into_iter().map(|word| parse_one(word).with_context(|| format!("'{word}'"))).collect()
}

#[cfg(test)]
mod tests {
    use ehbpf_runtime::layout::ContextField;

    use super::*;

    const SYMBOLS: SymbolContext<'_> = SymbolContext {
        pc: 0x1000,
        is_fixed: false,
        address_of: &|name| {
            ensure!(["table", "a", "b"].contains(&name), "no such symbol");
            Ok(0x4020)
        },
    };

    /// The tests that run on a kernel cover only that machine's syntax, so this covers both.
    #[test]
    fn the_syntax_is_the_file_s() {
        let text = "-4@[x2, w3, sxtw 2] 2@[sp, #-8] 8@[x0, #:lo12:table+4] 1@-7";
        let memory = |base, bytes| Argument {
            base: ContextField::new(base, 8),
            place: Argument::USER_MEMORY,
            bytes,
            ..Argument::default()
        };
        let index = ContextField { offset: 24, bytes: 4, is_signed: 1 };
        let expected = [
            Argument { index, shift: 2, is_signed: 1, ..memory(16, 4) },
            Argument { displacement: -8i64 as u64, ..memory(248, 2) },
            Argument { displacement: 0x24, ..memory(0, 8) },
            Argument { displacement: -7i64 as u64, bytes: 1, ..Argument::default() },
        ];
        assert_eq!(parse(text, Arch::Aarch64, &SYMBOLS).unwrap(), expected);
        let relative = Argument { displacement: 0x3028, ..memory(128, 4) };
        assert_eq!(parse("4@8+table(%rip)", Arch::X86_64, &SYMBOLS).unwrap(), [relative]);
    }

    #[test]
    fn what_can_t_be_read_is_never_guessed() {
        let too_many = "8@1 ".repeat(MAX_ARGUMENTS + 1);
        let neither =
            ["8@", "@", "3@1", "16@1", "8@1+", "8@(", "8@[", "8@99999999999999999999", &too_many];
        let x86_64 = ["8@%fs:8", "8@8(%rip)", "8@(%rax,%rbx,3)", "8@table(%rax)", "8@a-b(%rip)"];
        let aarch64 = ["8@x31", "8@[x0, x1, lsl 9]", "8@[x0]!", "8@d0", "8@[x0, 4+table]"];
        for (arch, own) in [(Arch::X86_64, x86_64), (Arch::Aarch64, aarch64)] {
            for text in neither.iter().chain(&own) {
                assert!(parse(text, arch, &SYMBOLS).is_err(), "{text}");
            }
        }
    }
}

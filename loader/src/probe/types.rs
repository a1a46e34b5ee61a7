//! Finds the size and sign of a function's argument or result: from the user, from DWARF, or from
//! the function's code.

use anyhow::{Result, anyhow};
use ehbpf_compiler::synth::calls::{self, ValueWidth};
use ehbpf_compiler::{Arch, Register};
use ehbpf_runtime::layout::{AmbiguousRange, Argument, Spec};
use ehbpf_runtime::usdt::register_offset;
use ehbpf_symbolize::{Integer, Signature, ValueType};
use foldhash::HashSet;

use super::functions::Functions;
use super::machine::{LanguageAbi, function_arguments};
use super::weight::{WeightExpression, WeightValue, with_type};
use super::{Arguments, ProbeKind, ProbedFile};

/// Every convention passes at least this many floats in registers.
const FLOAT_REGISTERS: usize = 8;

/// Returns a spec for each of `starts`. A start of `None` is a probe inside a function, where no
/// type is known.
pub fn specs(
    file: &ProbedFile,
    functions: &mut Functions<'_>,
    starts: &[Option<u64>],
    kind: ProbeKind,
    arguments: &Arguments,
) -> Result<Vec<Option<Spec>>> {
    let abi = if file.binary.is_go() { LanguageAbi::Go } else { LanguageAbi::C };
    let spec = arguments.select(&function_arguments(file.arch, kind, abi)?)?;
    let (Some(spec), Arguments::Weight(WeightExpression { value, stated_type: None })) =
        (spec, arguments)
    else {
        return Ok(vec![spec; starts.len()]);
    };
    let argument = spec.arguments[0];
    // The functions that are known not to return an integer, so that the result register holds
    // garbage.
    let mut without_value = HashSet::default();
    let declare = |&start: &Option<u64>| {
        let signature = functions.signature(start?)?;
        match *value {
            WeightValue::Argument(number) if !functions.is_rearranged(start?) => {
                parameter(&signature, number, file.arch, abi)
            }
            WeightValue::Result => {
                let integer = signature.result.and_then(ValueType::integer);
                if integer.is_none() && (signature.has_types || signature.result.is_some()) {
                    without_value.insert(start);
                }
                integer
            }
            _ => None,
        }
    };
    let declared: Vec<Option<Integer>> = starts.iter().map(declare).collect();
    functions.warnings.extend((!without_value.is_empty()).then(|| {
        format!(
            "{} of its functions return no integer or pointer, so their results have no weight; \
             to add up the result's register anyway, state a type, as in `retval:i64`",
            without_value.len()
        )
    }));

    let undeclared = starts.iter().zip(&declared).filter(|(_, integer)| integer.is_none());
    let undeclared: Vec<u64> = undeclared.filter_map(|(&start, _)| start).collect();
    let wanted = match value {
        WeightValue::Result => Some(calls::CallValue::Result),
        _ => register(file.arch, argument).map(calls::CallValue::Argument),
    };
    let widths = match wanted.filter(|_| !undeclared.is_empty()) {
        Some(wanted) => calls::widths(&file.file, &functions.extents(), &undeclared, wanted)
            .map_err(|error| anyhow!("can't read the code of {}: {error}", file.path.display()))?,
        None => Default::default(),
    };
    let spec = |(start, declared): (&Option<u64>, Option<Integer>)| match declared {
        Some(integer) => Some(Spec::new(&[with_type(argument, integer)])),
        None if without_value.contains(start) => Some(Spec::new(&[])),
        None => Some(undeclared_spec(argument, start.and_then(|at| widths.get(&at).copied()))),
    };
    Ok(starts.iter().zip(declared).map(spec).collect())
}

/// Returns the spec for a value of undeclared type. Code may show how many bytes a value has, but
/// never its sign. So the spec marks as doubtful the values that would be negative in a narrower
/// type.
pub fn undeclared_spec(argument: Argument, width: Option<ValueWidth>) -> Spec {
    let unsigned = |bytes| with_type(argument, Integer { bytes, is_signed: false });
    let negative_ints = AmbiguousRange { start: 1 << 31, length: 1 << 31 };
    let (argument, ambiguous) = match width {
        Some(ValueWidth::Boolean) => (unsigned(1), AmbiguousRange::default()),
        Some(ValueWidth::Half) => (unsigned(4), negative_ints),
        // A compiler may handle an `int` with 64-bit instructions, so small negative `int`s, such
        // as error codes, stay doubtful.
        Some(ValueWidth::Whole) => {
            (argument, AmbiguousRange { start: u32::MAX << 16, length: 1 << 16 })
        }
        None => (argument, negative_ints),
    };
    Spec { ambiguous, ..Spec::new(&[argument]) }
}

/// Returns the type of the parameter that is passed as integer argument `number`. Returns `None`
/// after a struct parameter, since the registers of later ones depend on its fields.
fn parameter(signature: &Signature, number: usize, arch: Arch, by: LanguageAbi) -> Option<Integer> {
    // On x86-64, the address for a large result is a hidden first argument.
    if signature.result == Some(ValueType::Other)
        && arch == Arch::X86_64
        && matches!(by, LanguageAbi::C)
    {
        return None;
    }
    let (mut integers, mut floats) = (0, 0);
    for &parameter in &signature.parameters {
        match parameter {
            ValueType::Integer(integer) if integers == number => return Some(integer),
            ValueType::Integer(_) => integers += 1,
            ValueType::Float if floats < FLOAT_REGISTERS => floats += 1,
            ValueType::Float | ValueType::Other => break,
        }
    }
    None
}

/// Returns the register that an argument is in, if it is in one.
fn register(arch: Arch, argument: Argument) -> Option<Register> {
    let holds = |&register: &Register| register_offset(arch, register) == argument.base.offset;
    (0..arch.pc().0).map(Register).find(holds).filter(|_| argument.place == 0)
}

//! Finds probe sites in the kernel: tracepoints, and functions for kprobes.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use ehbpf_compiler::Arch;
use ehbpf_runtime::layout::{Argument, ContextField, Spec};

use super::machine::{LanguageAbi, function_arguments};
use super::names::{check_limit, glob_matches, is_glob, suggest};
use super::resolve::Sites;
use super::tracefs::{KPROBES, Tracefs};
use super::types::undeclared_spec;
use super::weight::{WeightExpression, WeightValue};
use super::{Arguments, ProbeKind, ProbeSite};

/// The most functions or tracepoints that a probe may match. Removing each takes the kernel an
/// RCU grace period.
const MAX_MATCHES: usize = 100;

pub fn tracepoints(group: &str, name: &str, arguments: &Arguments) -> Result<Sites> {
    let tracefs = Tracefs::open()?;
    let all = tracefs.read("available_events").context("this kernel has no tracepoints")?;
    let wanted = format!("{group}:{name}");
    let matches: Vec<&str> = all.lines().filter(|line| glob_matches(&wanted, line)).collect();
    ensure!(
        !matches.is_empty(),
        "this kernel has no such tracepoint{}",
        Some(suggest(&wanted, all.lines()))
            .filter(|nearest| !nearest.is_empty())
            .unwrap_or_else(|| suggest(&format!(":{name}"), all.lines()))
    );
    check_limit(matches.len(), MAX_MATCHES, "tracepoints")?;
    let site = |name: &str| {
        let event = name.replacen(':', "/", 1);
        let format = tracefs.read(&format!("events/{event}/format"))?;
        Ok((ProbeSite::Tracepoint(tracefs.id(&event)?), field_spec(&format, arguments)?))
    };
    matches.into_iter().map(site).collect()
}

pub fn field_spec(format: &str, arguments: &Arguments) -> Result<Option<Spec>> {
    let fields: Vec<_> = format.lines().filter_map(field).collect();
    // A system call's first argument comes after its number.
    let numbered = || fields.iter().filter(|(name, _)| *name != "__syscall_nr");
    let Arguments::Weight(weight) = arguments else {
        let all: Vec<_> = numbered().map(|(_, argument)| argument.unwrap_or_default()).collect();
        return arguments.select(&all);
    };
    let named = |wanted: &str| fields.iter().find(|(name, _)| *name == wanted);
    let found = named(&weight.value.to_string()).or_else(|| match weight.value {
        WeightValue::Argument(number) => numbered().nth(number),
        WeightValue::Result => named("ret"),
        WeightValue::Field(_) => None,
    });
    match found {
        Some((_, Some(argument))) => Ok(Some(Spec::new(&[weight.retype(*argument)]))),
        Some((name, None)) => bail!("its field '{name}' is not a number"),
        None => {
            let names: Vec<&str> = numbered().map(|(name, _)| *name).collect();
            bail!("it has no field '{}'; its fields are: {}", weight.value, names.join(", "))
        }
    }
}

/// Parses a line such as `field:size_t count; offset:32; size:8; signed:0;`. An array or a string
/// gets a name, but no argument.
fn field(line: &str) -> Option<(&str, Option<Argument>)> {
    let value = |key| line.split(';').find_map(|part| part.trim().strip_prefix(key));
    let declaration = value("field:")?;
    let name = declaration.rsplit([' ', '*']).next()?.split('[').next()?;
    let (offset, bytes) = (value("offset:")?.parse().ok()?, value("size:")?.parse().unwrap_or(0));
    let is_signed = u8::from(value("signed:") == Some("1"));
    let is_number = matches!(bytes, 1 | 2 | 4 | 8) && !declaration.contains('[');
    let base = ContextField::new(offset, bytes);
    let declared = declaration.rsplit_once(' ').and_then(|(name, _)| narrow_type(name));
    let (bytes, is_signed) = declared.filter(|_| bytes == 8).unwrap_or((bytes, is_signed));
    let argument = Argument { base, bytes, is_signed, ..Default::default() };
    (!name.starts_with("common_")).then_some((name, is_number.then_some(argument)))
}

/// Returns the size and signedness of a C type of less than 8 bytes. The format of a system call's
/// tracepoint describes every argument as 8 unsigned bytes: the whole register.
fn narrow_type(name: &str) -> Option<(u8, u8)> {
    match name.strip_prefix("const ").unwrap_or(name) {
        "int" | "s32" | "__s32" | "pid_t" | "clockid_t" | "timer_t" | "mqd_t" | "key_t"
        | "key_serial_t" | "rwf_t" => Some((4, 1)),
        "unsigned" | "unsigned int" | "u32" | "__u32" | "uid_t" | "gid_t" | "qid_t" => Some((4, 0)),
        "umode_t" => Some((2, 0)),
        _ => None,
    }
}

pub fn functions(wanted: &str, arguments: &Arguments) -> Result<Sites> {
    let tracefs = Tracefs::open()?;
    tracefs.require(KPROBES)?;
    let mut spec =
        arguments.select(&function_arguments(Arch::HOST, ProbeKind::Kprobe, LanguageAbi::C)?)?;
    if let Arguments::Weight(WeightExpression { stated_type: None, .. }) = arguments {
        spec = spec.map(|spec| undeclared_spec(spec.arguments[0], None));
    }
    if let Some(digits) = wanted.strip_prefix("0x") {
        let address = u64::from_str_radix(digits, 16).ok().context("that is not an address")?;
        return Ok(vec![(ProbeSite::KernelFunction(format!("{address:#x}")), spec)]);
    }
    let symbols = std::fs::read_to_string("/proc/kallsyms").context("can't read /proc/kallsyms")?;
    let functions = || {
        symbols.lines().filter_map(|line| {
            let (address, rest) = line.split_once(' ')?;
            let name = rest.strip_prefix(['t', 'T', 'w', 'W'])?.trim_start().split('\t').next()?;
            // Skip the padding before a function, and the cold parts of one.
            let is_entry = !name.starts_with("__pfx_") && !name.starts_with("__cfi_");
            (is_entry && !name.contains(".cold")).then_some((name, address))
        })
    };
    let is_match = |name: &str| {
        let (source, suffix) = name.split_once('.').unwrap_or((name, ""));
        name == wanted || !suffix.contains("part.") && glob_matches(wanted, source)
    };
    let mut matches: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (name, address) in functions().filter(|(name, _)| is_match(name)) {
        matches.entry(name).or_default().push(address);
    }
    if matches.is_empty() {
        let nearest = suggest(wanted, functions().map(|(name, _)| name));
        bail!("the kernel has no function '{wanted}'{nearest}");
    }
    // A glob matches only traceable functions, since the kernel would refuse the others.
    if is_glob(wanted)
        && let Ok(list) = tracefs.read("available_filter_functions")
    {
        let traceable: HashSet<_> = list.lines().filter_map(|l| l.split(' ').next()).collect();
        matches.retain(|name, _| traceable.contains(name));
        ensure!(!matches.is_empty(), "the kernel allows a probe on none of those functions");
    }
    check_limit(matches.values().map(Vec::len).sum(), MAX_MATCHES, "functions")?;
    let mut sites = Vec::new();
    for (name, addresses) in matches {
        // A name that several functions share is ambiguous, so their addresses are used, unless the
        // kernel hides those.
        if addresses.len() > 1 && addresses[0] != addresses[1] {
            sites.extend(addresses.iter().map(|address| format!("0x{address}")));
        } else {
            sites.push(name.to_owned());
        }
    }
    Ok(sites.into_iter().map(|site| (ProbeSite::KernelFunction(site), spec)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_system_call_s_argument_has_its_declared_type() {
        let format = "field:int dfd; offset:16; size:8; signed:0;
            field:const int * ints; offset:24; size:8; signed:0;
            field:unsigned int fd; offset:32; size:8; signed:0;
            field:size_t count; offset:40; size:8; signed:0;";
        for (weight, expected) in [
            ("dfd", (4, 1)),
            ("ints", (8, 0)),
            ("fd", (4, 0)),
            ("count", (8, 0)),
            ("count:i16", (2, 1)),
            ("dfd:u64", (4, 1)),
        ] {
            let spec = field_spec(format, &Arguments::Weight(weight.parse().unwrap()));
            let argument = spec.unwrap().unwrap().arguments[0];
            assert_eq!((argument.bytes, argument.is_signed), expected, "{weight}");
        }
    }
}

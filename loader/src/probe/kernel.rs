//! The kernel's own sites: tracepoints, and functions for kprobes.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use ehbpf_compiler::Arch;
use ehbpf_runtime::layout::{Argument, Operand, Spec};

use super::machine::{Language, function_arguments};
use super::names::{check_limit, glob_matches, is_glob, suggest};
use super::resolve::Sites;
use super::tracefs::{KPROBES, Tracefs};
use super::{Arguments, Kind, Site, Weight};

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
        Ok((Site::Tracepoint(tracefs.id(&event)?), field_spec(&format, arguments)?))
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
    let found = named(&weight.to_string()).or_else(|| match weight {
        Weight::Argument(number) => numbered().nth(*number),
        Weight::ReturnValue => named("ret"),
        Weight::Field(_) => None,
    });
    match found {
        Some((_, Some(argument))) => Ok(Some(Spec::new(&[*argument]))),
        Some((name, None)) => bail!("its field '{name}' is not a number"),
        None => {
            let names: Vec<&str> = numbered().map(|(name, _)| *name).collect();
            bail!("it has no field '{weight}'; its fields are: {}", names.join(", "))
        }
    }
}

/// From `field:size_t count; offset:32; size:8; signed:0;`. An array or a string has no argument.
fn field(line: &str) -> Option<(&str, Option<Argument>)> {
    let value = |key| line.split(';').find_map(|part| part.trim().strip_prefix(key));
    let declaration = value("field:")?;
    let name = declaration.rsplit([' ', '*']).next()?.split('[').next()?;
    let (offset, bytes) = (value("offset:")?.parse().ok()?, value("size:")?.parse().unwrap_or(0));
    let is_signed = u8::from(value("signed:") == Some("1"));
    let is_number = matches!(bytes, 1 | 2 | 4 | 8) && !declaration.contains('[');
    let base = Operand::new(offset, bytes);
    let argument = Argument { base, bytes, is_signed, ..Default::default() };
    (!name.starts_with("common_")).then_some((name, is_number.then_some(argument)))
}

pub fn functions(wanted: &str, arguments: &Arguments) -> Result<Sites> {
    let tracefs = Tracefs::open()?;
    tracefs.require(KPROBES)?;
    let spec = arguments.select(&function_arguments(Arch::HOST, Kind::Kprobe, Language::C)?)?;
    if let Some(digits) = wanted.strip_prefix("0x") {
        let address = u64::from_str_radix(digits, 16).ok().context("that is not an address")?;
        return Ok(vec![(Site::KernelFunction(format!("{address:#x}")), spec)]);
    }
    let symbols = std::fs::read_to_string("/proc/kallsyms").context("can't read /proc/kallsyms")?;
    let functions = || {
        symbols.lines().filter_map(|line| {
            let (address, rest) = line.split_once(' ')?;
            let name = rest.strip_prefix(['t', 'T', 'w', 'W'])?.trim_start().split('\t').next()?;
            // Padding before a function, and parts of one.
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
    // The kernel would refuse the others.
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
        // A name that several functions have can't say which. Their addresses may be hidden.
        if addresses.len() > 1 && addresses[0] != addresses[1] {
            sites.extend(addresses.iter().map(|address| format!("0x{address}")));
        } else {
            sites.push(name.to_owned());
        }
    }
    Ok(sites.into_iter().map(|site| (Site::KernelFunction(site), spec)).collect())
}

//! Checks the exits of every function in installed libraries against objdump, and the inferred
//! widths of values.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::process::Command;

use ehbpf_compiler::Arch;
use ehbpf_compiler::arch::aarch64::x;
use ehbpf_compiler::arch::x86_64::RDI;
use ehbpf_compiler::synth::calls::{CallValue, ValueWidth, exits, widths};

use super::{assemble, build, skip, symbols};

fn run(machine: &str, tool: &str, arguments: &[&str]) -> Option<String> {
    let tool = format!("{machine}-linux-gnu-{tool}");
    let Ok(output) = Command::new(&tool).args(arguments).output() else { return skip(&tool) };
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Asserts that every exit is a return or a jump, and that at least `share` of all returns are
/// found.
fn check(machine: &str, library: &str, share: f64) -> Option<()> {
    let path = run(machine, "gcc", &[&format!("-print-file-name={library}")])?;
    let Ok(file) = File::open(path.trim()) else { return skip(library) };
    let hex = |text: &str| u64::from_str_radix(text.trim(), 16).ok();
    let frames = run(machine, "readelf", &["-wNf", path.trim()])?;
    let starts =
        frames.lines().filter_map(|line| hex(line.split_once(" pc=")?.1.split_once('.')?.0));
    let listing = run(machine, "objdump", &["-d", "--no-show-raw-insn", path.trim()])?;
    let instruction =
        |line| str::split_once(line, ":\t").and_then(|(at, text)| Some((hex(at)?, text)));
    let listing: BTreeMap<u64, &str> = listing.lines().filter_map(instruction).collect();
    let is_return = |text: &str| text.split_whitespace().take(2).any(|word| word == "ret");

    let mut found = BTreeSet::new();
    // Ask in batches, as a probe does, to stay within the work budget.
    for entries in Vec::from_iter(starts).chunks(1000) {
        for function in exits(&file, &[], entries).unwrap().into_values() {
            found.extend(function.returns);
            for call in function.tail_calls {
                let text = listing.get(&call.address).unwrap_or(&"");
                assert!(
                    text.starts_with(['j', 'b', 'c', 't', 'n']),
                    "{library}: {call:x?}: {text}"
                );
                assert!(call.otherwise.is_none_or(|at| listing.contains_key(&at)), "{call:x?}");
            }
        }
    }
    let all = listing.iter().filter(|(_, text)| is_return(text));
    let all: BTreeSet<u64> = all.map(|(&address, _)| address).collect();
    assert_eq!(&found - &all, BTreeSet::new(), "{library}");
    let enough = share * all.len() as f64;
    assert!(all.len() > 1000 && found.len() as f64 >= enough, "{library}: {:x?}", &all - &found);
    Some(())
}

#[test]
fn returns_in_the_c_and_c_plus_plus_libraries() {
    for machine in ["x86_64", "aarch64"] {
        check(machine, "libc.so.6", 0.99);
        check(machine, "libstdc++.so.6", 0.99);
    }
}

/// 5% of the returns that objdump lists are really bytes of the data tables in OpenSSL's code.
#[test]
fn returns_in_openssl() {
    check("x86_64", "libcrypto.so.3", 0.94);
}

#[test]
fn no_return_in_data_or_inside_an_instruction() {
    for arch in [Arch::X86_64, Arch::Aarch64] {
        let Some(elf) = assemble(arch, "-shared", "exits.S") else { return };
        let symbols = symbols(&elf);
        let named = |prefix: &str| -> BTreeSet<u64> {
            symbols.iter().filter(|(name, _)| name.starts_with(prefix)).map(|&(_, at)| at).collect()
        };
        let all = exits(&elf, &[], &Vec::from_iter(named("function_"))).unwrap();
        let found: BTreeSet<u64> = all.into_values().flat_map(|exits| exits.returns).collect();
        assert!(found.len() >= 4);
        assert_eq!(found, named("return_"), "{arch}");
    }
}

#[test]
fn widths_of_arguments_and_results() {
    for (machine, first) in [("x86_64", RDI), ("aarch64", x(0))] {
        let compilers = [
            format!("{machine}-linux-gnu-gcc"),
            format!("clang -fuse-ld=lld --target={machine}-linux-gnu"),
        ];
        for compiler in compilers {
            let Some(elf) = build(&format!("{compiler} -O2 -shared -fPIC -nostdlib"), "widths.c")
            else {
                return;
            };
            let mut checked = 0;
            for (name, address) in symbols(&elf) {
                let mut words = name.split('_');
                let (expected, value) = match (words.next(), words.next()) {
                    (Some(width), Some("argument")) => (width, CallValue::Argument(first)),
                    (Some(width), Some("result")) => (width, CallValue::Result),
                    _ => continue,
                };
                let found = match widths(&elf, &[], &[address], value).unwrap().get(&address) {
                    Some(ValueWidth::Boolean) => "boolean",
                    Some(ValueWidth::Half) => "half",
                    Some(ValueWidth::Whole) => "whole",
                    None => "unknown",
                };
                assert_eq!(found, expected, "{name} by {compiler}");
                checked += 1;
            }
            assert!(checked >= 11);
        }
    }
}

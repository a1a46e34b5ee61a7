//! Rules for code with no CFI, and the audit of CFI against code.

mod amend;
mod calls;
mod go;
mod hostile;
mod libc;
mod proof;
mod runtimes;
mod stale;
mod trampolines;

use std::process::Command;

use ehbpf_compiler::arch::aarch64::PC;
use ehbpf_compiler::arch::x86_64::RBX;
use ehbpf_compiler::elf::Image;
use ehbpf_compiler::synth::{CfiFault, audit};
use ehbpf_compiler::{Arch, CallFrames, Cfa, RegisterRule, Rule, compile};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSymbol};

/// Runs `[NAME=VALUE] command -o OUTPUT source` and returns the output, or `None` if the tool is
/// missing.
fn build(command: &str, source: &str) -> Option<Vec<u8>> {
    let directory = tempfile::tempdir().unwrap();
    let output = directory.path().join("program");
    let mut words = command.split(' ').peekable();
    let setting = words.next_if(|word| word.contains('=')).and_then(|word| word.split_once('='));
    let tool = words.next().unwrap();
    let mut command = Command::new(tool);
    command.envs(setting).args(words).arg("-o").arg(&output);
    let Ok(status) = command.arg(format!("tests/synth/{source}")).status() else {
        return skip(tool);
    };
    assert!(status.success());
    Some(std::fs::read(output).unwrap())
}

fn skip<T>(missing: &str) -> Option<T> {
    ehbpf_skip::skip(format_args!("{missing} is not installed"));
    None
}

fn assemble(arch: Arch, flags: &str, source: &str) -> Option<Vec<u8>> {
    let machine = match arch {
        Arch::Aarch64 => "aarch64",
        _ => "x86_64",
    };
    build(&format!("{machine}-linux-gnu-gcc -nostdlib {flags}"), &format!("{machine}/{source}"))
}

fn symbols(elf: &[u8]) -> Vec<(String, u64)> {
    let file = ElfFile64::<LittleEndian>::parse(elf).unwrap();
    let named = file.symbols().map(|s| (s.name().unwrap().into(), s.address()));
    named.collect()
}

/// Formats a rule in the notation of `without_cfi.S`.
fn describe(arch: Arch, rule: Option<Rule>) -> String {
    match rule {
        None => "gap".into(),
        Some(Rule::Outermost) => "outermost".into(),
        Some(Rule::Frame(frame)) if frame.signal => "signal".into(),
        Some(Rule::Frame(frame)) if frame.register(arch.sp()).is_some() => "withdrawn".into(),
        Some(Rule::Frame(frame)) => {
            let Cfa::Offset(base, offset) = frame.cfa else {
                return "expression".into();
            };
            let link = match (arch.link(), &frame.return_address) {
                (None, _) => String::new(),
                (_, RegisterRule::AtCfa(slot)) => format!(" at_{}", -slot),
                (_, RegisterRule::Register(holder)) => format!(" in_{}", holder.display(arch)),
                (_, other) => format!(" {other:?}"),
            };
            let saved = frame.registers.iter().map(|(register, rule)| match rule {
                RegisterRule::AtCfa(slot) => format!(" {}_{}", register.display(arch), -slot),
                _ => format!(" {}_elsewhere", register.display(arch)),
            });
            format!("{}_{offset}{link}{}", base.display(arch), saved.collect::<String>())
        }
        Some(other) => format!("{other:?}"),
    }
}

#[test]
fn assembly_gets_the_rules_that_it_expects() {
    check_expectations(Arch::ALL, "without_cfi.S");
}

#[test]
fn so_do_retpolines_computed_jumps_fibers_and_undescribed_frames() {
    check_expectations(Arch::ALL, "odd_flow.S");
}

fn check_expectations(arches: &[Arch], source: &str) {
    let mut mistakes = Vec::new();
    for &arch in arches {
        let Some(named) = assemble(arch, "-static", source) else { continue };
        let stripped = assemble(arch, "-static -s", source).unwrap();
        let mut labels = symbols(&named);
        labels.retain(|(name, _)| name.starts_with("expect "));
        assert!(labels.len() > 15);
        for (kind, elf) in [("named", named), ("stripped", stripped)] {
            let artifact = compile(&elf).unwrap();
            for (label, address) in &labels {
                let found = describe(arch, artifact.table().lookup(*address));
                if label.splitn(3, ' ').last() != Some(&found) {
                    mistakes.push(format!("{arch}, {kind}, {address:x}: {label}, found {found}"));
                }
            }
        }
    }
    assert!(mistakes.is_empty(), "{mistakes:#?}");
}

/// Asserts that the audit finds exactly these faults, each given as a function, an offset in it,
/// and the fault.
fn expect_faults(arch: Arch, faults: &[(&str, u64, CfiFault)]) {
    let Some(elf) = assemble(arch, "-static", "wrong_cfi.S") else {
        return;
    };
    let symbols = symbols(&elf);
    let start = |name: &str| symbols.iter().find(|symbol| symbol.0 == name).unwrap().1;
    let bytes = &elf[..];
    let image = Image::open(&bytes).unwrap();
    let wrong = audit(&image, &CallFrames::read(&image, None).unwrap());
    let found = wrong.iter().map(|w| (w.function.start, w.address - w.function.start, w.fault));
    let expected = faults.iter().map(|&(name, offset, fault)| (start(name), offset, fault));
    assert_eq!(Vec::from_iter(found), Vec::from_iter(expected));
}

#[test]
fn the_audit_finds_each_kind_of_fault() {
    let faults = [
        ("wrong_height", 4, CfiFault::CfaOffBy(-8)),
        ("wrong_base", 7, CfiFault::CfaBaseLost),
        ("wrong_slot", 2, CfiFault::Misplaced(RBX)),
    ];
    expect_faults(Arch::X86_64, &faults);
    let faults = [
        ("wrong_height", 4, CfiFault::CfaOffBy(-16)),
        ("wrong_slot", 4, CfiFault::Misplaced(PC)),
        ("unsaved_link", 8, CfiFault::Misplaced(PC)),
    ];
    expect_faults(Arch::Aarch64, &faults);
}

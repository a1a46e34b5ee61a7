//! Synthesizes rules for installed libraries with their CFI hidden, and compares them with that
//! CFI.

use std::fs::File;
use std::process::Command;

use ehbpf_compiler::arch::aarch64::{SP, X29};
use ehbpf_compiler::arch::x86_64::{RIP, RSP};
use ehbpf_compiler::elf::Image;
use ehbpf_compiler::expression::Op;
use ehbpf_compiler::{Arch, CallFrames, Cfa, RegisterRule, Rule, synth};

/// Opens the C library that this test runs on.
fn open_libc() -> File {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mut paths = maps.lines().filter_map(|line| line.split(' ').next_back());
    File::open(paths.find(|path| path.ends_with("/libc.so.6")).unwrap()).unwrap()
}

/// Opens one of the cross compiler's libraries.
pub fn open_for_aarch64(name: &str) -> Option<File> {
    let found =
        Command::new("aarch64-linux-gnu-gcc").arg(format!("-print-file-name={name}")).output();
    let file =
        found.ok().and_then(|path| File::open(str::from_utf8(&path.stdout).ok()?.trim()).ok());
    file.or_else(|| super::skip(&format!("aarch64's {name}")))
}

/// Evaluates a PLT's CFA, which is an expression in the stack pointer and the pc, at one pc.
fn resolve(cfa: &Cfa, pc: u64) -> Cfa {
    let evaluate = |ops: &[Op]| {
        let mut stack = Vec::new();
        for op in ops {
            let value = match *op {
                Op::Const(value) => value as u64,
                Op::Register(RSP) => 0,
                Op::Register(RIP) => pc,
                Op::Binary(op) => {
                    let right = stack.pop()?;
                    op.apply(stack.pop()?, right)?
                }
                _ => return None,
            };
            stack.push(value);
        }
        Some(Cfa::Offset(RSP, stack.pop()? as i64))
    };
    match cfa {
        Cfa::Expression(expression) => evaluate(&expression.0).unwrap_or(cfa.clone()),
        _ => cfa.clone(),
    }
}

/// Returns whether two rules have the same CFA and return address, and don't save any register in
/// different slots. Compilers describe a save late and often omit a restore, so one rule may have a
/// register that the other lacks.
fn agree(arch: Arch, cfi: &Rule, synthesized: &Rule, pc: u64) -> bool {
    let (Rule::Frame(cfi), Rule::Frame(synthesized)) = (cfi, synthesized) else {
        return cfi.is_outermost() == synthesized.is_outermost();
    };
    let is_same_slot = |(register, rule): &(_, RegisterRule)| {
        cfi.register(*register).is_none_or(|other| other == rule)
    };
    let is_same_cfa = match (resolve(&cfi.cfa, pc), &synthesized.cfa) {
        // On aarch64 we prefer an sp-based CFA, so only the saved registers can be compared.
        (Cfa::Offset(X29, _), Cfa::Offset(SP, _)) if arch == Arch::Aarch64 => true,
        (cfa, synthesized) => cfa == *synthesized,
    };
    let is_noted_late = arch.link().map(RegisterRule::Register).as_ref()
        == Some(&cfi.return_address)
        && matches!(synthesized.return_address, RegisterRule::AtCfa(_));
    is_same_cfa
        && (cfi.return_address == synthesized.return_address || is_noted_late)
        && synthesized.registers.iter().all(is_same_slot)
}

/// Returns the percentage of the code with CFI that gets synthesized rules, and the percentage of
/// those that agree.
fn coverage_and_agreement(name: &str, file: &File) -> (f64, f64) {
    let image = Image::open(file).unwrap();
    let cfi = CallFrames::read(&image, None).unwrap().rows;
    let mut blind = CallFrames::default();
    synth::complete(&image, &mut blind);

    let (mut bytes, mut covered, mut agreed) = (0, 0, 0);
    for row in cfi.rows() {
        for address in row.start..row.end {
            bytes += 1;
            if let Some(found) = blind.rows.find(address) {
                let (cfi, synthesized) = (cfi.rule(row.rule), blind.rows.rule(found.rule));
                covered += 1;
                agreed += u32::from(agree(image.headers.arch, cfi, synthesized, address));
            }
        }
    }
    let coverage = 100.0 * f64::from(covered) / f64::from(bytes);
    let agreement = 100.0 * f64::from(agreed) / f64::from(covered);
    println!(
        "{name}: {coverage:.2}% of {bytes} bytes are covered, and {agreement:.3}% of those agree"
    );
    (coverage, agreement)
}

fn wrong_functions(file: &File) -> Vec<synth::WrongCfi> {
    let image = Image::open(file).unwrap();
    synth::audit(&image, &CallFrames::read(&image, None).unwrap())
}

#[test]
fn synthesized_rules_agree_with_the_hidden_cfi() {
    let (coverage, agreement) = coverage_and_agreement("this machine's libc", &open_libc());
    assert!(coverage >= 90.0 && agreement > 99.9);
}

#[test]
fn synthesized_rules_for_aarch64_agree_with_the_hidden_cfi() {
    for name in ["libc.so.6", "libstdc++.so.6"] {
        let Some(file) = open_for_aarch64(name) else { return };
        let (coverage, agreement) = coverage_and_agreement(&format!("aarch64's {name}"), &file);
        assert!(coverage >= 90.0 && agreement > 99.9);
    }
}

#[test]
fn the_audit_reports_only_a_handful_of_functions() {
    for file in std::iter::once(open_libc()).chain(open_for_aarch64("libc.so.6")) {
        let wrong = wrong_functions(&file);
        // In 2.36 for x86-64: `__mpn_addmul_1`, `__mpn_submul_1` and `swapcontext`.
        assert!(wrong.len() <= 5, "{wrong:#x?}");
    }
}

#[test]
fn the_audit_knows_where_libgcc_for_aarch64_overwrites_its_frame() {
    let Some(file) = open_for_aarch64("libgcc_s.so.1") else { return };
    let faults = Vec::from_iter(wrong_functions(&file).iter().map(|wrong| wrong.fault));
    assert_eq!(faults, [synth::CfiFault::Overwritten; 4]);
}

/// Every hash table has a random key, so two runs would differ if iteration order mattered.
#[test]
fn an_artifact_is_the_same_in_every_run() {
    let mut elf = Vec::new();
    std::io::Read::read_to_end(&mut open_libc(), &mut elf).unwrap();
    let stored = || ehbpf_compiler::compile(&elf).unwrap().to_bytes();
    assert!(stored() == stored());

    let bytes = &elf[..];
    let synthesized = || {
        let mut cfi = CallFrames::default();
        synth::complete(&Image::open(&bytes).unwrap(), &mut cfi);
        format!("{:?} {:?}", cfi.rows.rules(), cfi.rows.rows())
    };
    let first = synthesized();
    assert!(first.len() > 100_000 && first == synthesized());
}

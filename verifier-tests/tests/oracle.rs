//! The quick run of the single-step oracle.

use std::io::ErrorKind;

use ehbpf_verifier_tests::machine::skip;
use ehbpf_verifier_tests::oracle::{self, PROGRAMS, Verdict};

/// The steps in which libgcc installs a handler's registers, six times in `exceptions`.
pub const MARKED_THROWS: u64 = 9200;
/// The steps in `generated` that lead to an indirect jump, with a stale return address on top of the
/// stack. That jump might be a tail call.
const MARKED_JUMPS: u64 = 100;

#[test]
fn every_instruction_has_the_true_stack_or_a_marked_one() {
    let directory = tempfile::tempdir().unwrap();
    for program in PROGRAMS {
        let name = program.name;
        let mut command = match program.build(directory.path()) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                skip(format_args!("the compiler for {name} is missing"));
                continue;
            }
            built => built.unwrap(),
        };
        let report = oracle::run(&mut command, u64::MAX).unwrap();
        assert!(!report.has_failed, "{name}");
        assert_good(
            Verdict::ALL.map(|verdict| report.count(verdict)),
            match name {
                "exceptions" => MARKED_THROWS,
                "generated" => MARKED_JUMPS,
                _ => 0,
            },
            &format!("{name}: {report:#?}"),
        );
    }
}

#[test]
fn the_proof_catches_a_share_of_the_stacks_of_corrupted_rules() {
    let directory = tempfile::tempdir().unwrap();
    let program = PROGRAMS.iter().find(|program| program.name == "static-glibc").unwrap();
    let mut command = program.build(directory.path()).unwrap();
    let report = oracle::run_corrupted(&mut command, u64::MAX).unwrap();
    let caught = report.count(Verdict::Disproved);
    let missed = report.count(Verdict::Wrong);
    assert!(caught > 100 && 5 * caught > missed, "{caught} caught, {missed} missed");
}

/// Checks a program's count of steps for each verdict. `marked_switches` more steps may be
/// incomplete, to allow for context switches.
#[track_caller]
pub fn assert_good(counts: [u64; Verdict::ALL.len()], marked_switches: u64, details: &str) {
    let (steps, count) = (counts.iter().sum::<u64>(), |verdict| counts[verdict as usize]);
    assert!(steps > 5000, "{details}");
    assert_eq!(count(Verdict::Wrong), 0, "{details}");
    assert!(count(Verdict::Incomplete) < steps / 100 + marked_switches, "{details}");
}

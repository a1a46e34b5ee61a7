//! The single-step oracle.

use ehbpf_verifier_tests::cross;
use ehbpf_verifier_tests::guest::Guest;
use ehbpf_verifier_tests::oracle::PROGRAMS;

use crate::oracle::{MARKED_THROWS, assert_good};

/// The steps in `swapcontext` and its like, whose CFI is withdrawn on this machine.
const MARKED_SWITCHES: u64 = 300;
const SIGNED: &str = "-mbranch-protection=standard";
const B_KEY_AND_SVE: &str = "-mbranch-protection=pac-ret+leaf+b-key -march=armv8.3-a+sve";

/// Steps through some of the oracle's programs, each built with more flags. `compiler` names what
/// stands for `gcc` or its like.
fn check(version: &str, compiler: fn(&str) -> &str, programs: &[(&str, &str)]) {
    let Some(guest) = Guest::arm64(version) else {
        return;
    };
    let directory = tempfile::tempdir().unwrap();
    let mut script = String::new();
    for (index, (name, flags)) in programs.iter().enumerate() {
        let binary = directory.path().join(format!("{name}-{index}"));
        let compiler = |name: &str| {
            let mut compiler = cross::compiler(compiler(name));
            compiler.args(flags.split_whitespace());
            compiler
        };
        let program = PROGRAMS.iter().find(|program| program.name == *name).unwrap();
        program.build_with(compiler, &binary).unwrap();
        script += &format!("env -i ./oracle {} || failed=yes\n", binary.display());
    }
    // With a real clock, a single-stepped read of the time in the vDSO never ends: each tick makes
    // it start again.
    let guest = guest.steady_clock().file(cross::program("oracle").unwrap()).file(directory.path());
    let printed = guest.timeout(1200 * programs.len()).run(&format!("{script}[ -z \"$failed\" ]"));
    println!("{printed}");
    let totals: Vec<_> = printed.lines().filter_map(|line| line.strip_prefix("| all |")).collect();
    assert_eq!(totals.len(), programs.len());
    for (row, (name, _)) in totals.into_iter().zip(programs) {
        let cells = row.split_terminator('|').map(|cell| cell.trim().parse().unwrap());
        let counts: [u64; _] = cells.skip(1).collect::<Vec<_>>().try_into().unwrap();
        assert_good(
            counts,
            if *name == "exceptions" { MARKED_THROWS } else { MARKED_SWITCHES },
            &printed,
        );
    }
}

#[test]
fn a_sample_has_no_wrong_frame() {
    check("6.12", |same| same, &[("static-glibc", B_KEY_AND_SVE)]);
}

#[test]
#[ignore = "takes minutes"]
fn no_program_has_a_wrong_frame() {
    check(
        "6.1",
        |same| same,
        &[
            ("lazy-binding", SIGNED),
            ("static-glibc", ""),
            ("static-musl", ""),
            ("static-musl", SIGNED),
            ("generated", ""),
            ("no-cfi-lld", ""),
            ("no-cfi-unoptimized", ""),
            ("exceptions", SIGNED),
        ],
    );
}

/// Debian 12's clang writes CFI that is false in prologues and epilogues.
#[test]
#[ignore = "takes minutes"]
fn nor_has_one_that_clang_built() {
    let programs = [("static-glibc", SIGNED), ("exceptions", "")];
    check("6.12", |gnu| if gnu == "g++" { "clang++" } else { "clang" }, &programs);
}

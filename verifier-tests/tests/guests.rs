//! On Debian's stock kernels, every program loads with room to spare and unwinds stacks.

use ehbpf_verifier_tests::batch::{self, Run};
use ehbpf_verifier_tests::guest::Guest;
use ehbpf_verifier_tests::{cases, workloads};

/// A case, and the engine to run it with.
const RUNS: [(&str, &str); 7] = [
    ("plain", "auto"),
    ("signal", "auto"),
    ("cfa-deref", "auto"),
    ("recursion-1000", "auto"),
    ("plt-resolve", "auto"),
    ("syscalls", "auto"),
    ("cfa-deref", "code"),
];

fn check(version: &str) {
    let Some(guest) = Guest::new(version) else {
        return;
    };
    let workloads = workloads::directory();
    let runs = RUNS.map(|(name, engine)| Run { case: cases::named(name), engine, workloads });
    batch::check(guest, version, &runs);
}

#[test]
fn linux_6_1() {
    check("6.1");
}

#[test]
fn linux_6_12() {
    check("6.12");
}

//! Every workload's stacks are right, end to end, on this machine's kernel.

use std::collections::BTreeSet;

use ehbpf_verifier_tests::cases::{self, Case};
use ehbpf_verifier_tests::{machine, workloads};

/// A case of each way to find a caller, and of each way for a mapping to change.
const SPREAD: [&str; 12] = [
    "recursion-1000",
    "syscalls",
    "static",
    "plt-resolve",
    "prologues",
    "cfa-r12",
    "cfa-deref",
    "openssl-sha256-avx2",
    "signal-at-entry",
    "cgo",
    "dlopen-reuse",
    "jit-callback",
];

#[track_caller]
fn run_all(cases: impl Iterator<Item = Case>, options: &[&str]) {
    if !machine::is_root() {
        return;
    }
    let runnable = cases.filter(|case| workloads::is_built(case.name));
    let failures: Vec<_> = runnable.filter_map(|case| case.run(options).err()).collect();
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

macro_rules! groups {
    ($($group:ident),*) => {
        $(#[test]
        fn $group() {
            let name = stringify!($group).replace('_', "-");
            run_all(cases::all().filter(|case| case.group == name), &[]);
        })*

        #[test]
        fn the_tests_have_the_groups_of_the_table() {
            let in_table = cases::all().map(|case| case.group.replace('-', "_"));
            let tested = [$(stringify!($group).to_owned()),*];
            assert_eq!(BTreeSet::from_iter(in_table), BTreeSet::from(tested));
        }
    };
}

groups!(basic, link, cfi, signal, no_cfi, go, process, jit, symbols, trigger);

#[test]
fn the_table_engine_alone() {
    run_all(SPREAD.into_iter().map(cases::named), &["--engine", "table"]);
}

#[test]
fn the_code_engine() {
    run_all(SPREAD.into_iter().map(cases::named), &["--engine", "code"]);
}

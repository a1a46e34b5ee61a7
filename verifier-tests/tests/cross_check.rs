//! Compares BPF's walk, with all its short cuts, with the user-space walk of a snapshot of the same
//! sample.

use std::fs;
use std::process::Command;

use ehbpf_verifier_tests::machine::{ehbpf, is_root};
use ehbpf_verifier_tests::workloads;
use serde_json::Value;

/// Records a command, and checks that both walks agree on each sample. Returns the folded stacks
/// and the `--stats`.
fn cross_checked(command: &[&str], engine: &str) -> (String, Value) {
    let scratch = tempfile::tempdir().unwrap();
    let stats = scratch.path().join("stats.json");
    let output = Command::new(ehbpf())
        .args(["record", "--cross-check", "--no-cache", "--no-inlines", "--as-root", "-o-"])
        .args(["--engine", engine, "--stats"])
        .arg(&stats)
        .arg("--")
        .args(command)
        .current_dir(workloads::directory())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let stats: Value = serde_json::from_slice(&fs::read(stats).unwrap()).unwrap();
    let checked = &stats["cross_checked"];
    assert!(
        checked["differed"].is_null() && checked["agreed"].as_u64() > Some(100),
        "{command:?} by {engine}: {stats}"
    );
    (String::from_utf8(output.stdout).unwrap(), stats)
}

#[test]
fn short_cuts_change_no_stack_while_stacks_and_libraries_change() {
    if !is_root() {
        return;
    }
    for (program, engine) in
        [("./restless", "auto"), ("./restless", "code"), ("./restless-fp", "auto")]
    {
        let (folded, _) = cross_checked(&[program], engine);
        for frame in [";handler;", ";sparse;", ";both;", ";red_work;", ";blue_work;"] {
            assert!(folded.contains(frame), "no {frame} in {program} by {engine}");
        }
    }
}

#[test]
fn short_cuts_change_no_stack_of_go_across_its_switches() {
    if !is_root() {
        return;
    }
    let (folded, _) = cross_checked(&["./go-morestack"], "auto");
    assert!(folded.contains(";runtime.morestack"), "{folded}");
}

#[test]
fn the_kernel_evaluates_every_operator_of_an_expression() {
    if !is_root() {
        return;
    }
    let (folded, _) = cross_checked(&["./cfa-operators"], "table");
    let in_leaf: Vec<_> = folded.lines().filter(|line| line.contains(";spin")).collect();
    assert!(!in_leaf.is_empty());
    for line in in_leaf {
        assert!(
            line.starts_with("cfa-operators;_start;")
                && line.contains(";main;outer;inner;shuffles;burn;spin"),
            "{line}"
        );
    }
}

#[test]
fn depth_does_not_depend_on_the_number_of_tail_calls() {
    if !is_root() {
        return;
    }
    let (folded, stats) = cross_checked(&["./bounce"], "code");
    let figure = |name: &str| stats[name].as_u64().unwrap();
    // A walk gets past `bounce` only by chunks of both the program and libc, and switching between
    // them uses up the tail calls.
    assert!(figure("frames_by_code") > 4 * figure("samples"), "{stats}");
    for line in folded.lines().filter(|line| line.contains(";spin")) {
        assert!(
            line.starts_with("bounce;_start;") && line.matches(";bounce;").count() == 40,
            "{line}"
        );
    }
}

#[test]
fn chunks_take_odd_frames() {
    if !is_root() {
        return;
    }
    // `plain` runs first to give libc's chunk time to load. It adds few frames to the total.
    let script =
        "./plain 2000; ./signal-nested 400; ./signal-at-entry 400; LD_BIND_NOT=1 ./plt-lazy 400;
        ./realign 400; ./cfa-deref 400; ./cfa-rbx 400; ./ra-register 400; ./alloca 400";
    let (_, stats) = cross_checked(&["sh", "-ec", script], "code");
    let share = stats["frames_by_code"].as_f64().unwrap() / stats["frames"].as_f64().unwrap();
    assert!(share > 0.5 && share <= 1.0, "{stats}");
}

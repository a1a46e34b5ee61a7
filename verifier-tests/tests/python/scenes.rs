//! Unusual ways to run Python, and a heap that is corrupt.

use super::{DEBIAN, assert_only, python_part, pythons, recorder, trace};

const IN_THREAD: &str = "_bootstrap;_bootstrap_inner;run";

#[test]
fn forked_children_many_threads_and_a_subinterpreter() {
    let Some(recorder) = recorder() else { return };
    for python in pythons() {
        let traced = trace(&recorder, &format!("-- {python} scenes.py forks crowd subinterpreter"));
        let expected = [
            ("<module>;forks;in_child;probe", 20),
            (&format!("{IN_THREAD};member;probe"), 200),
            ("<module>;subinterpreter;<module>;inside", 1),
        ];
        assert_only(&traced, &expected);
    }
}

#[test]
fn a_greenlets_stack_ends_at_its_own_function() {
    let Some(recorder) = recorder() else { return };
    let traced = trace(&recorder, &format!("-- {DEBIAN} scenes.py greenlets"));
    assert_only(&traced, &[("resumed;probe", 1), ("<module>;greenlets;probe", 1)]);
    assert_eq!(traced.count_with(";_start;"), 1, "{:#?}", traced.stacks);
}

#[test]
fn max_depth_counts_the_frames_of_both_kinds() {
    let Some(recorder) = recorder() else { return };
    for python in pythons() {
        let run = |depth: usize| {
            let options =
                format!("--no-inlines --max-depth {depth} -- {python} scenes.py deep=300");
            trace(&recorder, &options).stacks.remove(0).0
        };
        let whole = run(4096);
        assert_eq!(python_part(&whole), format!("<module>;deep;{}probe", "descend;".repeat(301)));
        let frames = Vec::from_iter(whole.split(';').skip(1));
        assert_eq!(run(frames.len()), whole);
        for depth in [frames.len() - 1, 40] {
            let inner = frames[frames.len() - depth..].join(";");
            assert_eq!(run(depth), format!("python3;[incomplete: too-deep];{inner}"), "{python}");
        }
    }
}

#[test]
fn a_corrupt_chain_is_marked_and_gives_no_wrong_frame() {
    let Some(recorder) = recorder() else { return };
    let faults =
        "loop wild-caller no-caller wild-code other-object wild-name name-is-no-text wild-position";
    let scenes = Vec::from_iter(faults.split(' ').map(|fault| format!("corrupt={fault}")));
    let traced = trace(&recorder, &format!("-- {DEBIAN} scenes.py {}", scenes.join(" ")));
    assert_only(&traced, &[("[incomplete: runtime-chain]", scenes.len() as u64)]);
    assert_eq!(traced.count_with(";poke;"), scenes.len() as u64);
}

#[test]
fn a_huge_name_and_an_endless_line_table_are_cut() {
    let Some(recorder) = recorder() else { return };
    let traced =
        trace(&recorder, &format!("-- {DEBIAN} scenes.py corrupt=huge-name corrupt=endless-table"));
    let cut = format!("<module>;corrupt;a:b  [31m{}…", "c".repeat(1015));
    assert_only(&traced, &[(&cut, 1), ("<module>;corrupt;victim", 1)]);
}

//! Python's frames in each command.

use std::collections::BTreeSet;

use super::{DEBIAN, count, python_part, pythons, recorder, trace};
use crate::recording::recorded::Recorded;

#[test]
fn stacks_shows_the_lines_of_waiting_and_running_threads() {
    let Some(recorder) = recorder() else { return };
    for python in pythons() {
        let mut target = recorder.start_until_ready(&format!("exec {python} scenes.py hang"));
        let listing = recorder.succeed(&format!("$EHBPF stacks --no-inlines -p {}", target.id()));
        drop(target.stdin.take());
        target.wait().unwrap();
        let source = Vec::from_iter(include_str!("programs/scenes.py").lines());
        for (function, text) in [("sleeper", "sleep(600)"), ("hang", "stdin.read()")] {
            let line = source.iter().position(|line| line.contains(text)).unwrap() + 1;
            let frame =
                format!("{function} ({}:{line})_[p]\n", recorder.path("scenes.py").display());
            assert!(listing.contains(&frame), "{python}: no {frame} in {listing}");
        }
        assert!(
            listing.contains("spinner (") && !listing.contains("[incomplete"),
            "{python}: {listing}"
        );
    }
}

#[test]
fn waits_and_leaks_have_their_python_callers() {
    let Some(recorder) = recorder() else { return };
    let weighted = |script: String| recorder.read_as(recorder.run(&script), 0, Recorded::weighted);
    for mode in ["--off-cpu", "--wall"] {
        let recorded = weighted(format!("$RECORD {mode} -- {DEBIAN} scenes.py nap busy=0.2"));
        assert!(count(&recorded, "<module>;nap") >= 199_000, "{mode}: {:#?}", recorded.stacks);
        assert!(mode == "--off-cpu" || count(&recorded, "<module>;busy;work") > 100_000);
    }
    let leaked = weighted(format!("$TRACE --leaks -- {DEBIAN} scenes.py leak"));
    assert_eq!(
        leaked.count(|it| python_part(it) == "<module>;leak" && it.contains("ffi_call")),
        123_456
    );
}

#[test]
fn a_wait_from_before_the_recording_has_its_python_caller() {
    let Some(recorder) = recorder() else { return };
    let mut target = recorder.start_until_ready(&format!("exec {DEBIAN} scenes.py hang"));
    let output = recorder.run(&format!("$RECORD --off-cpu -d 200ms -p {}", target.id()));
    drop(target.stdin.take());
    target.wait().unwrap();
    let recorded = recorder.read_as(output, 0, Recorded::weighted);
    assert!(
        count(&recorded, "_bootstrap;_bootstrap_inner;run;sleeper") >= 190_000,
        "{:#?}",
        recorded.stacks
    );
}

#[test]
fn the_agent_names_each_interval() {
    let Some(recorder) = recorder() else { return };
    recorder.succeed(&format!(
        "$EHBPF agent -F 99 --interval 1s --output-dir profiles -- {DEBIAN} scenes.py busy=2.5"
    ));
    let files = ehbpf::output::profiles_in(&recorder.path("profiles")).unwrap();
    let folded =
        files.iter().map(|file| recorder.run(&format!("$EHBPF report {} -o -", file.display())));
    let named =
        folded.filter(|it| String::from_utf8_lossy(&it.stdout).contains(";work (scenes.py)_[p]"));
    assert!(named.count() >= 2, "{files:?}");
}

#[test]
fn bpf_and_user_space_pair_the_frames_alike() {
    let Some(recorder) = recorder() else { return };
    let traced = trace(&recorder, &format!("--cross-check -- {DEBIAN} oracle.py 1 10"));
    let checked = &traced.stats["cross_checked"];
    assert!(checked["differed"].is_null() && checked["agreed"].as_u64() > Some(30), "{checked}");
}

#[test]
fn no_runtimes_gives_the_same_native_frames_and_loads_nothing() {
    let Some(recorder) = recorder() else { return };
    let [with, without] = ["", "--no-runtimes"]
        .map(|it| trace(&recorder, &format!("{it} -- {DEBIAN} scenes.py forks deep=3")));
    let natives = |recorded: &Recorded| {
        let native = |stack: &str| {
            Vec::from_iter(stack.split(';').filter(|it| !it.ends_with("_[p]"))).join(";")
        };
        BTreeSet::from_iter(recorded.stacks.iter().map(|(stack, count)| (native(stack), *count)))
    };
    assert_eq!(natives(&with), BTreeSet::from_iter(without.stacks.iter().cloned()));
    let loads =
        |recorded: &Recorded| !recorded.stats["verified_instructions"]["ehbpf_python"].is_null();
    assert!(loads(&with) && !loads(&without) && !loads(&recorder.record("-- sleep 0.05")));
}

/// conda-forge's builds have DWARF, so their evaluators have inlined frames.
#[test]
fn a_python_frame_follows_the_evaluator_and_nothing_inlined_into_that() {
    let Some(recorder) = recorder() else { return };
    let python = &pythons()[0];
    let recorded = recorder.record(&format!("-- {python} scenes.py busy=0.3"));
    recorder.succeed(&format!("$RECORD --no-symbols -o raw.pb.gz -- {python} scenes.py busy=0.3"));
    let named_later = recorder.succeed("$EHBPF report raw.pb.gz -o -");
    for stack in recorded.stacks.iter().map(|(stack, _)| &**stack).chain(named_later.lines()) {
        let frames = Vec::from_iter(stack.split(';'));
        let callers = frames.windows(2).filter(|pair| pair[1].contains("_[p]")).map(|pair| pair[0]);
        callers.for_each(|it| {
            assert!(it.ends_with("_[p]") || it == "_PyEval_EvalFrameDefault", "{stack}")
        });
    }
    assert!(python == DEBIAN || recorded.count_with("_[i]") > 0 && named_later.contains("_[i]"));
}

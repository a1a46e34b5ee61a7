//! A walk ends, marked, whatever the registers, the stack and the CFI say.

use super::recorder;
use crate::recording::limits::while_ehbpf_is_stopped;
use crate::recording::recorded::Recorded;

const MAX_DEPTH: usize = 100;

/// Each state of `hostile.c`, why its walk ends, and how many frames it has by then.
const STATES: [(&str, &str, usize); 13] = [
    ("unmapped", "unreadable-stack", 1),
    ("kernel", "unreadable-stack", 1),
    ("wrapping", "bad-frame", 1),
    ("looped", "bad-frame", 2),
    ("looped-stacks", "bad-frame", 5),
    ("looped-signal", "too-deep", MAX_DEPTH),
    ("standing", "bad-frame", 1),
    ("creeping", "too-deep", MAX_DEPTH),
    ("endless", "unsupported-cfi", 1),
    ("return-to-data", "unknown-mapping", 1),
    ("run-in-data", "no-frame-pointer", 1),
    ("corrupted", "unknown-mapping", 5),
    ("jump-to-data", "unknown-mapping", 4),
];

fn assert_marked(recorded: &Recorded) {
    for (state, reason, depth) in STATES {
        let mut samples = 0;
        for (stack, count) in &recorded.stacks {
            let frames = Vec::from_iter(stack.split(';').filter(|name| !name.ends_with("_[k]")));
            let is_in_state = match frames[..] {
                [.., "loop_in_handler", "spin"] => true,
                [.., "loop_in_handler"] => false,
                // Code in data counts as JIT code, and has no name.
                [.., leaf] => {
                    leaf.starts_with(if state == "run-in-data" { "[jit+" } else { "loop_" })
                }
                [] => false,
            };
            // The first instruction of `loop_creeping` has yet to set its frame pointer.
            if frames[0] == state && is_in_state && (state != "creeping" || frames.len() > 3) {
                let mark = format!("[incomplete: {reason}]");
                assert!(frames[1] == mark && frames.len() - 2 == depth, "{stack}");
                samples += count;
            }
        }
        assert!(samples >= 5, "{state}: {:#?}\n{}", recorded.stacks, recorded.stderr);
    }
}

#[test]
fn in_the_kernel_with_every_engine() {
    let Some(recorder) = recorder() else { return };
    let record = |engine, rounds| {
        let options = format!("--engine {engine} --max-depth {MAX_DEPTH} --no-inlines");
        let recorded = recorder.record(&format!("{options} -- ./hostile 30 {rounds}"));
        assert_marked(&recorded);
        recorded
    };
    record("table", 2).assert_in_kernel(60);
    record("auto", 2).assert_in_kernel(60);
    // Chunks are loaded in the background, and most of these stacks have a frame for them.
    let has_used_chunks = |recorded: Recorded| {
        recorded.stat("frames_by_code") > recorded.stat("samples") && recorded.stat("in_kernel") > 0
    };
    assert!([4, 16, 64].into_iter().any(|rounds| has_used_chunks(record("code", rounds))));
}

#[test]
fn in_user_space() {
    let Some(recorder) = recorder() else { return };
    let options = format!("--max-depth {MAX_DEPTH} --no-inlines");
    let recorded =
        recorder.record(&format!("{options} {}", while_ehbpf_is_stopped("./hostile 30")));
    assert_marked(&recorded);
    assert!(recorded.stat("in_kernel") < 30, "{}", recorded.stderr);
}

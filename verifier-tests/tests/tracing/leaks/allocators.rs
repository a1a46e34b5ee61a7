//! The entry points of each allocator.

use super::*;

const PRELOADS: [&str; 3] = ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"];

/// Traces a command, and checks its leaks against the bytes that it says it has leaked.
#[track_caller]
pub fn assert_exact(tracer: &Recorder, command: &str) {
    let traced = trace(tracer, &format!("--leaks -- {command}"));
    assert_leaked(&traced, declared_leaks(&traced.stdout));
}

#[test]
fn a_sized_free_leaves_no_leak() {
    let Some(tracer) = leak_tracer() else { return };
    let traced = trace(&tracer, "--leaks -- ./sized-free");
    assert_leaked(&traced, 777);
    assert_eq!(traced.stat("samples"), 1000 + 1 + traced.count_with("_dl_init").min(1));
}

#[test]
fn the_c_libraries() {
    let Some(tracer) = leak_tracer() else { return };
    for ending in ["", "-static", "-musl", "-musl-static"] {
        assert_exact(&tracer, &format!("./standard{ending}"));
    }
}

#[test]
fn jemalloc() {
    let Some(tracer) = leak_tracer() else { return };
    for ending in ["", "-built-in", "-prefixed"] {
        assert_exact(&tracer, &format!("./jemalloc{ending}"));
    }
}

#[test]
fn tcmalloc() {
    let Some(tracer) = leak_tracer() else { return };
    assert_exact(&tracer, "./tcmalloc");
}

#[test]
fn mimalloc() {
    let Some(tracer) = leak_tracer() else { return };
    assert_exact(&tracer, "./mimalloc");
}

#[test]
fn the_standard_functions_of_each() {
    let Some(tracer) = leak_tracer() else { return };
    let commands = PRELOADS.map(|it| format!("export LD_PRELOAD={it}; ./standard; ./operators"));
    assert_exact(&tracer, &format!("sh -ec '{}'", commands.join("; ")));
}

/// mimalloc is left out: as Debian builds it, its `new` aborts where it would throw.
#[test]
fn exceptions_and_cancellation_pass_through_new() {
    let Some(tracer) = leak_tracer() else { return };
    assert_exact(&tracer, "./operators-static unwind");
    for preload in ["", PRELOADS[0], PRELOADS[1]] {
        assert_exact(&tracer, &format!("env LD_PRELOAD={preload} ./operators unwind"));
    }
}

#[test]
fn a_call_that_is_not_seen_to_return_is_counted_as_such() {
    let Some(tracer) = leak_tracer() else { return };
    let traced = trace(&tracer, "--leaks -- env LD_PRELOAD=./libshim.so ./standard");
    // Of its three calls of `calloc`, two get their blocks from the C library.
    assert_eq!(
        traced.count_with(";leaky;"),
        declared_leaks(&traced.stdout) - 2,
        "{:#?}",
        traced.stacks
    );
    assert_eq!(traced.count_with(";tidy;"), 0, "{:#?}", traced.stacks);
    assert!((1..=3).contains(&traced.stat("unseen_allocations")), "{}", traced.stderr);
    traced.assert_stderr_has("not seen to return");
}

#[test]
fn one_that_is_stripped_of_its_names_is_said_to_be_unknown() {
    let Some(tracer) = leak_tracer() else { return };
    let traced = trace(&tracer, "--leaks -- ./jemalloc-stripped");
    traced.assert_stderr_has("has jemalloc built in");
    let path = tracer.path("jemalloc-stripped").canonicalize().unwrap();
    assert_eq!(traced.stats["unwatched_allocators"], serde_json::json!([path]));
    // Its blocks from `malloc` are freed by functions that have no probe.
    assert_eq!(traced.count_with(";malloc"), 0, "{:#?}", traced.stacks);
}

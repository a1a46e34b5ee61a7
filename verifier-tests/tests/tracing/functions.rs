//! Which functions the FUNCTION in a probe's text selects.

use ehbpf_verifier_tests::workloads;

use super::*;

/// Checks how often each probe is hit in one run of the command.
#[track_caller]
fn assert_hits(tracer: &Recorder, path: &str, command: &str, functions: &[(&str, u64)]) {
    let probe = |function| format!("uprobe:{path}:{function}");
    let probes: String = functions.iter().map(|&(f, _)| format!("-e '{}' ", probe(f))).collect();
    let traced = trace(tracer, &format!("{probes} -- {command}"));
    let hits = |function| traced.count(|stack| stack.ends_with(&format!(";{}", probe(function))));
    let found: Vec<_> = functions.iter().map(|&(function, _)| (function, hits(function))).collect();
    assert_eq!(found, functions, "{:#?}", traced.stacks);
}

pub fn address_of(tracer: &Recorder, program: &str, symbol: &str) -> u64 {
    let listed = tracer.run(&format!("nm {program} | grep ' {symbol}$'")).stdout;
    u64::from_str_radix(std::str::from_utf8(&listed[..16]).unwrap(), 16).unwrap()
}

#[test]
fn names_globs_and_addresses() {
    let Some(tracer) = tracer() else { return };
    let address = format!("{:#x}", address_of(&tracer, "names", "pick_fast"));
    let functions = [
        ("shop::price", 2),
        ("_ZN4shop5priceEi", 1),
        // As a glob, it would match `operator*=` too.
        ("shop::Cart::operator*", 1),
        ("shop::Cart::*", 2),
        // The function's `.cold` part gets no probe.
        ("shop::check", 1),
        ("*check*", 1),
        ("cloned", 1),
        // An ifunc is hit once, in its implementation, and never in its resolver.
        ("pick", 1),
        ("pick*", 1),
        (&address, 1),
    ];
    assert_hits(&tracer, "./names", "./names", &functions);
    assert_hits(&tracer, "stripped", "./stripped", &[("shop::price", 2), ("pick", 1)]);
}

#[test]
fn versions() {
    let Some(tracer) = tracer() else { return };
    let functions = [("step", 20), ("step@@NEW", 20), ("step@OLD", 10)];
    assert_hits(&tracer, "./liblate.so", "./calls later 10", &functions);
}

/// Some of `memset`'s implementations start with an instruction that the kernel would run wrongly.
#[test]
fn the_ifuncs_of_libc() {
    let Some(tracer) = tracer() else { return };
    for (function, bytes) in [("memset", 770), ("memcpy", 50)] {
        let arguments = format!("-e uprobe:libc.so.6:{function} --weight arg2 -- ./calls strings");
        assert_has(&trace(&tracer, &arguments), &[("calls;MAIN;strings;*", bytes)]);
    }
}

#[test]
fn a_stripped_go_program() {
    let Some(tracer) = tracer().filter(|_| workloads::is_built("go-stripped")) else { return };
    let program = workloads::path("go-stripped");
    let traced = trace(&tracer, &format!("-e uprobe:{0}:main.main -- {0} 1", program.display()));
    // Go starts a function afresh if it has had to yield or to grow its stack.
    let hits = total(&traced, "go-stripped;*;runtime.main;main.main");
    assert!(hits > 0 && hits == traced.count(|_| true), "{:#?}", traced.stacks);
}

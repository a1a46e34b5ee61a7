//! A probe that can't be set is refused before the command starts.

use super::functions::address_of;
use super::*;

#[track_caller]
fn assert_refused(tracer: &Recorder, options: &str, status: i32, message: &str) {
    tracer.assert_fails(&format!("$TRACE {options} -- touch started"), status, message);
    assert!(!tracer.path("started").exists());
}

#[test]
fn what_is_unknown_gets_the_nearest_names() {
    let Some(tracer) = tracer() else { return };
    for (probe, message) in [
        ("uprobe:./calls:midle", "did you mean middle"),
        ("uprobe:./names:price", "did you mean shop::price"),
        ("'uprobe:./names:shop::price(int)'", "did you mean shop::price"),
        ("uprobe:./names:_ZN4shop5checkEi.cold", "has no function"),
        ("uprobe:./liblate.so:step@NONE", "has no function"),
        ("uprobe:libstdc+:f", "did you mean libstdc++"),
        ("uprobe:./nothing:f", "can't open ./nothing"),
        ("uprobe:/etc/passwd:f", "not an ELF file"),
        ("uprobe:/dev/zero:f", "not a regular file"),
        ("usdt:./calls:calls:tock", "did you mean calls:tick"),
        ("usdt:./names:a:b", "has no USDT probes"),
        ("'uprobe:libc:*'", "the limit is 1000"),
    ] {
        assert_refused(&tracer, &format!("-e {probe}"), 125, message);
    }
    assert_refused(&tracer, "-e uprobe:libc", 2, "uprobe:PATH:FUNCTION");
}

#[test]
fn a_weight_that_the_probe_lacks() {
    let Some(tracer) = tracer() else { return };
    for (options, message) in [
        ("usdt:./calls:calls:tick --weight arg1", "its last is arg0"),
        ("uprobe:./calls:leaf --weight arg12", "its last is arg11"),
        ("uprobe:./calls:leaf --weight retval", "only a uretprobe"),
        ("uprobe:./calls:leaf --weight size", "only a tracepoint"),
        ("uretprobe:./calls:leaf --weight arg0", "no arg0 at a return"),
    ] {
        assert_refused(&tracer, &format!("-e {options}"), 125, message);
    }
    assert_refused(&tracer, "-e uprobe:./calls:leaf --weight arg0:int", 2, "one of u8, i8");
}

#[test]
fn a_probe_that_would_crash_the_target() {
    let Some(tracer) = tracer() else { return };
    let inside = address_of(&tracer, "calls", "leaf") + 1;
    let data = address_of(&tracer, "calls", "count");
    for (probe, message) in [
        (format!("uprobe:./calls:{inside:#x}"), "no instruction"),
        (format!("uprobe:./calls:{data:#x}"), "no code there"),
        (format!("uretprobe:./calls:{inside:#x}"), "at a function's start"),
    ] {
        assert_refused(&tracer, &format!("-e {probe}"), 125, message);
    }
}

#[test]
fn damaged_notes_cost_only_themselves() {
    let Some(tracer) = tracer() else { return };
    let bytes = std::fs::read(tracer.path("specs")).unwrap();
    let notes = bytes.windows(8).position(|window| window == b"stapsdt\0").unwrap() - 12;
    // Each byte of the second note is damaged in turn.
    let length = |at: usize| 20 + usize::from(bytes[at + 4]).next_multiple_of(4);
    let second = notes + length(notes);
    for at in second..second + length(second) {
        let mut damaged = bytes.clone();
        damaged[at] ^= 0x9b;
        std::fs::write(tracer.path("damaged"), damaged).unwrap();
        let output = tracer.run("$EHBPF probes damaged");
        let printed = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success() && printed.contains("constant_42"), "{at}: {printed}");
        assert!(!printed.contains(|c: char| c.is_control() && c != '\n'), "{at}: {printed}");
    }
}

//! Threads that are blocked before a recording begins.

use super::*;

/// Checks a `--wall` recording of `asleep 4` that lasted `duration` microseconds.
pub fn assert_asleep(recorded: &Recorded, duration: u64) {
    assert_through(recorded, "stuck", 4 * duration..=6 * duration);
    let in_futex = recorded.count(|stack| {
        stack.contains(";stuck;")
            && stack.contains("futex_wait_[k]")
            && !stack.contains("[incomplete")
    });
    assert_eq!(in_futex, through(recorded, "stuck"), "{:#?}", recorded.stacks);
    // Each of the five threads is counted for the whole duration.
    let each = in_futex / 4;
    assert_through(recorded, "main", each * 85 / 100..=each * 115 / 100);
}

#[test]
fn wall_time_has_them_from_the_start() {
    let Some(recorder) = recorder() else { return };
    let target = Running::start(&recorder, "./asleep 4");
    for options in ["--no-cache", "--timeline"] {
        let script = format!("$RECORD --wall {options} -d 1 -p {}", target.pid());
        assert_asleep(&weighted(&recorder, &script), 1_000_000);
    }
}

#[test]
fn a_deadlock_is_off_cpu() {
    let Some(recorder) = recorder() else { return };
    let target = Running::start(&recorder, "./states");
    let recorded = weighted(&recorder, &format!("$RECORD --off-cpu -d 500ms -p {}", target.pid()));
    let each = through(&recorded, "forwards");
    assert!(each >= 500_000, "{:#?}", recorded.stacks);
    for function in ["backwards", "signalled", "main"] {
        assert_through(&recorded, function, each..=each);
    }
    assert_through(&recorded, "spinning", 0..=0);
    assert_eq!(
        [recorded.stat("samples"), recorded.stat("complete")],
        [4, 4],
        "{}",
        recorded.stderr
    );
}

#[test]
fn an_early_wait_ends_when_its_thread_wakes() {
    let Some(recorder) = recorder() else { return };
    let script = "sh -c 'echo ready; read line; exec sleep 1'";
    let mut target = Running::start(&recorder, script);
    let ehbpf = recorder.attach(&format!("--off-cpu -p {}", target.pid()));
    std::thread::sleep(std::time::Duration::from_millis(200));
    drop(target.child.stdin.take());
    let recorded = recorder.read_as(ehbpf.wait_with_output().unwrap(), 0, Recorded::weighted);
    let reading = recorded.count(|stack| stack.starts_with("sh;") && stack.contains("pipe_read"));
    assert!((200_000..1_000_000).contains(&reading), "{:#?}", recorded.stacks);
    assert!(recorded.count(|stack| stack.starts_with("sleep;")) > 900_000);
}

//! `ehbpf stacks`.

use super::*;

const STACKS: &str = "$EHBPF stacks -o out.folded --stats out.json";

/// Checks that each thread of `states` is counted once, with its own whole stack.
pub fn assert_states(recorded: &Recorded) {
    let signalled = format!(";signalled{};", ";descend".repeat(200));
    for part in [
        ";forwards;deadlock;",
        ";backwards;deadlock;",
        &signalled,
        ";handler;",
        ";spinning",
        ";main;",
    ] {
        assert_eq!(recorded.count_with(part), 1, "{part}: {:#?}", recorded.stacks);
    }
    assert_eq!(
        [recorded.stat("samples"), recorded.stat("complete")],
        [5, 5],
        "{}",
        recorded.stderr
    );
}

#[test]
fn each_thread_counts_once_whatever_its_state() {
    let Some(recorder) = recorder() else { return };
    let target = Running::start(&recorder, "./states");
    assert_states(&recorder.read(recorder.run(&format!("{STACKS} -p {}", target.pid())), 0));
    recorder.succeed(&format!("kill -STOP {}; sleep 0.2", target.pid()));
    assert_states(&recorder.read(recorder.run(&format!("{STACKS} -p {}", target.pid())), 0));
    let listing = recorder.succeed(&format!("$EHBPF stacks -p {}", target.pid()));
    assert_eq!(listing.matches(", stopped: ").count(), 5, "{listing}");
}

#[test]
fn the_listing_has_ids_states_and_lines() {
    let Some(recorder) = recorder() else { return };
    let target = Running::start(&recorder, "./states");
    let listing = recorder.succeed(&format!("$EHBPF stacks -p {}", target.pid()));
    let mut source = include_str!("programs/states.c").lines();
    let line = 1 + source.position(|line| line.contains("stop on this line")).unwrap();
    assert_eq!(target.stdout.len(), 4);
    for (function, tid) in target.stdout.iter().map(|line| line.split_once(' ').unwrap()) {
        let mut groups = listing.split("\n\n");
        let group = groups.find(|group| group.contains(&format!("    {function} ("))).unwrap();
        let states = if function == "spinning" {
            &["running", "waiting for a CPU"][..]
        } else {
            &["sleeping"]
        };
        let heading = |state| format!("1 thread\n  states, pid {}, {state}: {tid}\n", target.pid());
        assert!(states.iter().any(|state| group.starts_with(&heading(state))), "{group}");
        let is_deadlocked = function.ends_with("wards");
        assert_eq!(group.contains(&format!("states.c:{line})\n")), is_deadlocked, "{group}");
    }
}

#[test]
fn equal_stacks_are_listed_once() {
    let Some(recorder) = recorder() else { return };
    let target = Running::start(&recorder, "./asleep 2000");
    let listing =
        recorder.succeed(&format!("prlimit --nofile=128 $EHBPF stacks -p {}", target.pid()));
    assert!(listing.starts_with("2,000 threads\n"), "{listing}");
    assert_eq!([listing.matches(" stuck (").count(), listing.matches(" main (").count()], [1, 1]);
    let ids =
        listing.lines().filter_map(|line| line.strip_prefix("  asleep, pid ")?.split(": ").nth(1));
    assert_eq!(ids.flat_map(str::split_whitespace).count(), 2001);
}

#[test]
fn a_title_is_as_it_is_now() {
    let Some(recorder) = recorder() else { return };
    let script = format!("{STACKS} --group-by cmdline -d 2 -- ./titles --port 5432 --and-wait");
    let recorded = recorder.read(recorder.run(&script), 0);
    assert_eq!(recorded.count(|stack| stack.starts_with("a: busy;")), 1, "{:#?}", recorded.stacks);
}

#[test]
fn a_command_is_looked_at_after_the_delay_and_then_ended() {
    let Some(recorder) = recorder() else { return };
    assert_states(&recorder.read(recorder.run(&format!("{STACKS} -d 2 -- ./states")), 0));
    let gone = recorder.read(recorder.run(&format!("{STACKS} -- sh -c 'exit 3'")), 3);
    gone.assert_stderr_has("0 threads: the target had none left");
}

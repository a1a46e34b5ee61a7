//! Each microsecond of CPU time has the same chance of a sample.

use super::*;

/// Checks that the samples account for the CPU time that was used, which is at least `least_ms`.
#[track_caller]
pub fn assert_covered(recorded: &Recorded, least_ms: u64) {
    let [used, sampled] =
        ["used_ns", "sampled_ns"].map(|field| recorded.stats["cpu_time"][field].as_u64().unwrap());
    assert!((least_ms..least_ms * 4).contains(&(used / 1_000_000)), "{}", recorded.stderr);
    assert!((0.75..1.5).contains(&(sampled as f64 / used as f64)), "{}", recorded.stderr);
    assert!(recorded.stats["cpu_time"]["shortfall"].is_null(), "{}", recorded.stderr);
    recorded.assert_stderr_has("of CPU time, and the target used");
}

#[test]
fn both_halves_of_short_threads_get_their_share() {
    let Some(recorder) = recorder() else { return };
    let recorded = recorder.record("-- ./short_threads");
    for half in ["first", "second"] {
        assert_through(&recorded, half, 750..=1250);
    }
    assert_covered(&recorded, 1800);
}

#[test]
fn short_processes_get_their_share() {
    let Some(recorder) = recorder() else { return };
    let recorded = recorder.record("-F 99 -- ./short_processes");
    assert_through(&recorded, "short_work", 205..=380);
    assert_through(&recorded, "long_work", 80..=175);
    assert_covered(&recorded, 4000);
}

#[test]
fn the_clock_does_not_keep_step_with_a_timer_of_the_same_rate() {
    let Some(recorder) = recorder() else { return };
    for (frequency, expected) in [(100, 12..=90), (500, 130..=290)] {
        let recorded = recorder.record(&format!("-F {frequency} -- ./periodic timer"));
        for half in ["first", "second"] {
            assert_through(&recorded, half, expected.clone());
        }
    }
}

#[test]
fn work_that_a_tick_wakes_gets_its_share() {
    let Some(recorder) = recorder() else { return };
    let recorded = recorder.record("-F 10000 -- ./periodic naps");
    for half in ["first", "second"] {
        assert_through(&recorded, half, 700..=4000);
    }
}

#[test]
fn a_command_that_is_shorter_than_a_period_may_get_a_sample() {
    let Some(recorder) = recorder() else { return };
    // The command uses over a third of a period. With 30 tries, chance fails this once in 200,000
    // runs.
    let is_sampled = |_| recorder.record("-F 5 -- ./lives 170").stat("samples") > 0;
    assert!((0..30).any(is_sampled));
}

#[test]
fn cpu_time_from_before_the_recording_is_not_held_against_it() {
    let Some(recorder) = recorder() else { return };
    let target = Running::start(&recorder, "sh -c './deep; echo ready; exec sleep 60'");
    let recorded = recorder.record(&format!("-d 100ms -p {}", target.pid()));
    assert!(recorded.stats["cpu_time"]["used_ns"].as_u64().unwrap() < 50_000_000);
}

#[test]
fn a_stack_that_is_slow_to_walk_gets_its_share() {
    let Some(recorder) = recorder() else { return };
    for options in ["", "--timeline"] {
        let recorded = recorder.record(&format!("-F 20000 {options} -- ./deep"));
        let [deep, shallow] =
            [";main;deep", ";main;shallow"].map(|part| recorded.count_with(part) as f64);
        let share = deep / (deep + shallow);
        assert!((0.42..0.58).contains(&share), "{share}: {}", recorded.stderr);
        assert_covered(&recorded, 1000);
    }
}

#[test]
fn wall_time_adds_up_for_short_threads() {
    let Some(recorder) = recorder() else { return };
    let recorded = weighted(&recorder, "$RECORD --wall -- ./lives 2000");
    assert_lives(&recorded, &recorded.stdout, 2000);
}

/// Checks a `--wall` recording of `lives` with this many threads against the total that it printed.
pub fn assert_lives(recorded: &Recorded, printed: &str, threads: u64) {
    let lived: f64 = printed.trim().parse().unwrap();
    let counted = through(recorded, "life") + through(recorded, "[waiting to start]");
    assert!((0.75..1.2).contains(&(counted as f64 / lived)), "{counted} of {lived}");
    for half in ["work", "rest"] {
        assert_through(recorded, half, threads * 300..=u64::MAX);
    }
}

#[test]
fn descriptors_do_not_grow_with_threads() {
    let Some(recorder) = recorder() else { return };
    let target = Running::start(&recorder, "./asleep 5000");
    let script = format!("prlimit --nofile=128 $RECORD -d 1 -p {}", target.pid());
    assert_through(&recorder.read(recorder.run(&script), 0), "main", 5..=300);
}

#[test]
fn a_forked_child_has_its_own_command_line_once_it_changes_it() {
    let Some(recorder) = recorder() else { return };
    assert_titles(&recorder.record("--group-by cmdline -- ./titles --port 5432"), 60);
}

/// Checks that each process title has at least `least` samples, all in the function that ran under
/// that title.
pub fn assert_titles(recorded: &Recorded, least: u64) {
    let long = "b: a title that is longer than the arguments";
    for (function, titles) in [
        ("as_parent", &["./titles --port 5432"][..]),
        ("as_idle", &["a: idle", "b: idle"]),
        ("as_busy", &["a: busy", long]),
    ] {
        let under = |title: &&str| {
            let root = format!("{title};");
            recorded.count(|stack| stack.starts_with(&root) && stack.contains(function))
        };
        assert!(titles.iter().all(|title| under(title) >= least), "{:#?}", recorded.stacks);
        assert_eq!(titles.iter().map(under).sum::<u64>(), through(recorded, function));
    }
}

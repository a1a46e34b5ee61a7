//! Which tasks are sampled: `-p`, children and PID namespaces.

use std::time::Duration;

use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use super::recorded::Recorded;
use super::recorder::Recorder;

/// Starts `tasks` in this mode, attaches to it, and records until it exits.
fn attach_to(recorder: &Recorder, mode: &str) -> Recorded {
    let mut target = recorder.start_until_ready(&format!("exec ./tasks {mode}"));
    let ehbpf = recorder.attach(&format!("-p {0},{0}", target.id()));
    assert!(target.wait().unwrap().success());
    recorder.read(ehbpf.wait_with_output().unwrap(), 0)
}

#[test]
fn old_and_new_threads_and_children_are_each_counted_once() {
    let Some(recorder) = Recorder::new() else {
        return;
    };
    let counts = attach_to(&recorder, "family").assert_whole(&[
        ("tasks;THREAD;old_thread", 150),
        ("tasks;THREAD;new_thread", 150),
        ("tasks;MAIN;family;start_child;old_child", 150),
        ("tasks;MAIN;family;start_child;new_child", 150),
    ]);
    assert!(counts.iter().all(|&count| count < 300), "{counts:?}");
}

#[test]
fn other_processes_do_not_crowd_out_the_targets_records() {
    let Some(recorder) = Recorder::new() else {
        return;
    };
    // ehbpf doesn't drain its rings while it sets or removes a probe, and the neighbour fills them
    // in less time.
    let mut neighbour = recorder.shell("exec ./mappings flood").spawn().unwrap();
    let trace = "$TRACE -e uprobe:./tasks:burn -- sh -c './tasks named'";
    let outputs = [(); 3].map(|()| (recorder.run(trace), recorder.succeed("cat out.folded")));
    neighbour.kill().unwrap();
    neighbour.wait().unwrap();
    for (output, stacks) in outputs {
        assert!(output.status.success() && stacks.ends_with(";worker;burn 1\n"), "{stacks}");
    }
}

#[test]
fn a_time_namespace_changes_nothing() {
    let Some(recorder) = Recorder::new() else {
        return;
    };
    for offset in [-10, 100_000] {
        let record = "$RECORD -- sh -c './tasks named; true'";
        let output = recorder.run(&format!("unshare -T --monotonic {offset} -f {record}"));
        recorder.read(output, 0).assert_whole(&[("worker;THREAD;worker", 150)]);
    }
}

#[test]
fn a_process_outlives_its_main_thread() {
    let Some(recorder) = Recorder::new() else {
        return;
    };
    attach_to(&recorder, "leaderless").assert_whole(&[("tasks;THREAD;survivor", 150)]);
}

#[test]
fn a_process_that_we_didnt_start_is_left_running() {
    let Some(recorder) = Recorder::new() else {
        return;
    };
    let mut target = recorder.start_until_ready("exec ./tasks endless");
    let output = recorder.run(&format!("$RECORD -d 500ms -p {}", target.id()));
    let is_running = target.try_wait().unwrap().is_none();
    target.kill().unwrap();
    recorder.read(output, 0).assert_whole(&[("tasks;MAIN;endless", 1)]);
    assert!(is_running);

    let exited = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    waitid(WaitId::Pid(Pid::from_child(&target)), exited).unwrap();
    recorder.assert_fails(&format!("$RECORD -p {}", target.id()), 1, "has exited");
    target.wait().unwrap();
}

#[test]
fn a_process_may_exit_at_any_point_of_our_start() {
    let Some(recorder) = Recorder::new() else {
        return;
    };
    for milliseconds in [5, 50, 150, 400] {
        let mut target = recorder.start_until_ready("exec ./tasks endless");
        let ehbpf = recorder.shell(&format!("$RECORD -p {}", target.id())).spawn();
        std::thread::sleep(Duration::from_millis(milliseconds));
        target.kill().unwrap();
        let output = ehbpf.unwrap().wait_with_output().unwrap();
        target.wait().unwrap();
        if !String::from_utf8_lossy(&output.stderr).contains("has exited") {
            recorder.read(output, 0).assert_no_wrong_frame(&[("tasks;MAIN;endless", 0)]);
        }
    }
}

#[test]
fn forked_children_need_no_help_from_user_space() {
    let Some(recorder) = Recorder::new() else {
        return;
    };
    let recorded = recorder.record("-- ./tasks forks");
    let counts = recorded.assert_whole(&[("tasks;MAIN;forks;brief", 300), ("tasks;MAIN;forks", 0)]);
    assert!(recorded.stat("in_kernel") >= counts[0], "{}", recorded.stderr);
}

#[test]
fn inside_a_pid_namespace_pids_are_our_own() {
    let Some(recorder) = Recorder::new() else {
        return;
    };
    let script = "unshare -pf --mount-proc $RECORD --group-by pid -- ./tasks named";
    let recorded = recorder.read(recorder.run(script), 0);
    let pid = recorded.stdout.split(' ').next().unwrap();
    recorded.assert_whole(&[(&format!("{pid};THREAD;worker"), 150)]);

    let script = "unshare -pf --mount-proc $RECORD -- unshare -pf ./mappings toggled";
    let recorded = recorder.read(recorder.run(script), 0);
    recorded.assert_whole(&[("mappings;MAIN;toggled;*", 450)]);
    recorded.assert_in_kernel(50);

    recorder.assert_fails("unshare -pf $RECORD -- true", 125, "mount -t proc");
}

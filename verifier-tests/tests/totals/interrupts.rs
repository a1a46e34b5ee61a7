//! Ctrl-C reaches a command once, and a second one stops our waiting.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::*;
use crate::agent::eventually;

/// Starts ehbpf as a shell starts a job, and waits for its command's first output.
fn start_job(recorder: &Recorder, arguments: &str) -> Child {
    let mut job = recorder.shell(&format!("exec $RECORD {arguments} 2>stderr"));
    let mut ehbpf = job.process_group(0).spawn().unwrap();
    ehbpf.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    ehbpf
}

fn wait_for_stderr(recorder: &Recorder, text: &str) {
    eventually(|| {
        fs::read_to_string(recorder.path("stderr")).ok().filter(|stderr| stderr.contains(text))
    });
}

#[test]
fn after_ctrl_c_at_a_terminal_the_command_ends_in_its_own_time() {
    let Some(recorder) = recorder() else { return };
    let script = "SHELL=/bin/sh script -qec 'exec $RECORD -- ./graceful' /dev/null";
    let mut terminal = recorder.shell(script).spawn().unwrap();
    let mut lines = BufReader::new(terminal.stdout.as_mut().unwrap()).lines();
    lines.find(|line| line.as_ref().unwrap().contains("ready")).unwrap().unwrap();
    let mut keyboard = terminal.stdin.take().unwrap();
    keyboard.write_all(b"\x03").unwrap();
    recorder.read(terminal.wait_with_output().unwrap(), 0);
    assert!(recorder.path("saved").exists());
}

#[test]
fn a_second_ctrl_c_stops_waiting_for_the_command() {
    let Some(recorder) = recorder() else { return };
    // The command ignores SIGINT but not SIGTERM, and exits when its input closes.
    let command = "sh -c 'trap \"\" INT; echo ready; read line; touch lived'";
    let mut ehbpf = start_job(&recorder, &format!("-- {command}"));
    let input = ehbpf.stdin.take();
    kill_process_group(Pid::from_child(&ehbpf), Signal::INT).unwrap();
    wait_for_stderr(&recorder, "waiting for the command");
    assert!(recorder.path("out.folded").exists() && ehbpf.try_wait().unwrap().is_none());

    kill_process_group(Pid::from_child(&ehbpf), Signal::INT).unwrap();
    assert_eq!(ehbpf.wait().unwrap().code(), Some(128 + libc::SIGINT));
    wait_for_stderr(&recorder, "has had your Ctrl-C, and still runs");
    drop(input);
    eventually(|| recorder.path("lived").exists().then_some(()));
}

#[test]
fn a_second_ctrl_c_stops_waiting_for_a_table() {
    let Some(recorder) = recorder() else { return };
    let main =
        "int main() { for (volatile int i = 0; i < 1e8; i++); write(1, \"r\", 1); pause(); }";
    slow_tables::build_maze(&recorder, main, 2_000_000);
    // A shell starts the program, so that its table isn't compiled in advance.
    let ehbpf = start_job(&recorder, "-- sh -c 'exec ./maze'");
    kill_process(Pid::from_child(&ehbpf), Signal::INT).unwrap();
    wait_for_stderr(&recorder, "waiting for unwind tables");
    kill_process(Pid::from_child(&ehbpf), Signal::INT).unwrap();
    let recorded = recorder.read(ehbpf.wait_with_output().unwrap(), 128 + libc::SIGTERM);
    assert!(recorded.count_with("maze;[incomplete: not-ready]") > 5, "{:#?}", recorded.stacks);
}

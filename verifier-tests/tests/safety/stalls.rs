//! Readers that stop reading. `recording/limits.rs` stops ehbpf itself.

use std::fs;
use std::io::{PipeReader, PipeWriter, Write, pipe, read_to_string};
use std::os::unix::process::ExitStatusExt;
use std::process::Child;

use rustix::pipe::fcntl_getpipe_size;
use rustix::process::{Pid, Signal, kill_process};

use super::{PLAIN, kept_in, recorder};
use crate::agent::eventually;
use crate::recording::recorder::{Recorder, files_in};

fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = pipe().unwrap();
    writer.write_all(&vec![b'\n'; fcntl_getpipe_size(&writer).unwrap()]).unwrap();
    (reader, writer)
}

fn terminate(child: &mut Child) -> std::process::ExitStatus {
    kill_process(Pid::from_child(child), Signal::TERM).unwrap();
    eventually(|| child.try_wait().unwrap())
}

/// Waits until ehbpf reports the stall, and returns the path of the copy that it saved.
fn copy_after_stall(recorder: &Recorder) -> String {
    let stderr = || fs::read_to_string(recorder.path("stderr")).ok();
    let stderr = eventually(|| stderr().filter(|stderr| stderr.contains("isn't being read")));
    let copy = kept_in(&stderr);
    assert!(recorder.succeed(&format!("$EHBPF report {copy} -o -")).contains(PLAIN));
    copy.to_owned()
}

#[test]
fn a_profile_is_kept_until_standard_output_is_read() {
    let Some(recorder) = recorder() else { return };
    let (reader, writer) = full_pipe();
    let script = "TMPDIR=$PWD exec $RECORD -o - -- ./plain 100 2>stderr";
    let mut ehbpf = recorder.shell(script).stdout(writer).spawn().unwrap();
    let copy = copy_after_stall(&recorder);
    assert!(recorder.path("out.json").exists());
    let files = fs::read_to_string(recorder.path("out.folded")).unwrap();
    assert_eq!(read_to_string(reader).unwrap().trim_start(), files);
    assert!(ehbpf.wait().unwrap().success() && !fs::exists(copy).unwrap());
}

#[test]
fn the_copy_stays_if_the_reader_goes_away_instead() {
    let Some(recorder) = recorder() else { return };
    let (reader, writer) = full_pipe();
    let script = "TMPDIR=$PWD exec $EHBPF record -o - -- ./plain 100 2>stderr";
    let mut ehbpf = recorder.shell(script).stdout(writer).spawn().unwrap();
    let copy = copy_after_stall(&recorder);
    drop(reader);
    assert!(ehbpf.wait().unwrap().success() && fs::exists(copy).unwrap());
}

#[test]
fn a_signal_ends_the_wait_for_a_fifo_and_leaves_the_copy() {
    let Some(recorder) = recorder() else { return };
    let script = "mkfifo fifo; TMPDIR=$PWD exec $EHBPF record -o fifo -- ./plain 100 2>stderr";
    let mut ehbpf = recorder.shell(script).spawn().unwrap();
    let copy = copy_after_stall(&recorder);
    assert_eq!(terminate(&mut ehbpf).signal(), Some(libc::SIGTERM));
    assert!(fs::exists(copy).unwrap());
}

#[test]
fn a_recording_goes_on_while_its_messages_wait() {
    let Some(recorder) = recorder() else { return };
    let (reader, writer) = full_pipe();
    let mut target = recorder.shell("exec ./plain 600000").spawn().unwrap();
    let script = format!("exec $RECORD -p {} -d 300ms", target.id());
    let mut ehbpf = recorder.shell(&script).stderr(writer).spawn().unwrap();
    let folded = std::panic::catch_unwind(|| {
        eventually(|| fs::read_to_string(recorder.path("out.folded")).ok())
    });
    terminate(&mut target);
    let stderr = read_to_string(reader).unwrap();
    assert!(folded.unwrap().contains(PLAIN) && ehbpf.wait().unwrap().success());
    let stderr = stderr.trim();
    assert!(
        stderr.starts_with("ehbpf: recording") && stderr.ends_with("wrote out.folded"),
        "{stderr}"
    );
}

#[test]
fn the_agent_exports_and_ends_while_nobody_reads_its_log() {
    let Some(recorder) = recorder() else { return };
    let (_reader, writer) = full_pipe();
    let script = "mkdir out; exec $EHBPF agent -F 499 --interval 100ms --output-dir out \
        --metrics-addr off -- ./plain 600000";
    let mut agent = recorder.shell(script).stderr(writer).spawn().unwrap();
    let directory = recorder.path("out");
    eventually(|| (directory.exists() && files_in(&directory).count() >= 3).then_some(()));
    assert_eq!(terminate(&mut agent).code(), Some(128 + libc::SIGTERM));
    assert!(recorder.succeed("$EHBPF report out -o -").contains(PLAIN));
}

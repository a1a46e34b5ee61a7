//! SIGKILL at any moment leaves the target as it was and every file whole, and the next run clears
//! the rest.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::process::Child;
use std::time::Instant;

use ehbpf_verifier_tests::machine::skip;

use super::stacks::send_command;
use super::usdt::groups_of;
use super::*;
use crate::agent::eventually;
use crate::random::Generator;

const KILLS: usize = 8;
const PROBES: &str = "-e usdt:./calls:calls:tick -e uretprobe:./calls:outer -e uprobe:./calls:leaf";
/// A command that writes its pid to a file, and then runs the server.
const COMMAND: &str = "-- sh -c 'echo $$ >pid; exec ./calls serve 10'";

/// Times the command, then kills it at moments spread over that time. `check` follows each kill.
/// A last run must succeed and leave no temporary file.
fn kill_at_random(tracer: &Recorder, seed: u64, command: &str, mut check: impl FnMut(&mut Child)) {
    let command = format!("exec $EHBPF {command}");
    let start = Instant::now();
    tracer.succeed(&format!("mkdir -p out; {command}"));
    let (whole, mut random) = (start.elapsed(), Generator(seed));
    for kill in 0..KILLS {
        tracer.succeed("rm -rf pid cache");
        let mut ehbpf = tracer.shell(&command).spawn().unwrap();
        let thousandths = (kill * 1000 + random.below(1000)) / KILLS;
        std::thread::sleep(whole * thousandths as u32 / 1000);
        // `wait` would close standard input, and so end the command.
        let input = ehbpf.stdin.take();
        ehbpf.kill().unwrap();
        ehbpf.wait().unwrap();
        ehbpf.stdin = input;
        check(&mut ehbpf);
        assert_files_are_whole(tracer);
    }
    tracer.succeed(&format!("rm -rf cache; {command}"));
    assert_eq!(tracer.succeed("find . -name '.ehbpf*'"), "");
}

/// Checks that no output is truncated. With `O_TMPFILE`, that holds for temporary files too.
fn assert_files_are_whole(tracer: &Recorder) {
    tracer.succeed(
        r#"for file in $(find out cache -type f 2>/dev/null); do
            case $(head -c 5 $file | tr -d '\0') in
            ehbpf) $EHBPF dump --table $file >/dev/null ;;
            '<?xml') tail -n 1 $file | grep -q '</svg>' ;;
            *) gzip -t <$file ;;
            esac
        done"#,
    );
}

/// Checks that the server has no breakpoint and no raised semaphore, and still serves.
#[track_caller]
fn assert_untouched(tracer: &Recorder, pid: u32, server: &mut Child) {
    let program = fs::read(tracer.path("calls")).unwrap();
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let text = maps.lines().find(|line| line.contains(" r-xp ") && line.ends_with("/calls"));
    let fields = Vec::from_iter(text.unwrap().split([' ', '-']));
    // The permissions have a dash of their own.
    let [start, end, offset] = [0, 1, 4].map(|at| usize::from_str_radix(fields[at], 16).unwrap());
    let mut code = vec![0; (end - start).min(program.len() - offset)];
    // A child that is between `fork` and `exec` holds the events for a moment.
    eventually(|| {
        let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
        memory.read_exact_at(&mut code, start as u64).unwrap();
        (program[offset..].starts_with(&code) && send_command(server, b'n') == 0).then_some(())
    });
}

/// Checks that the command either never started, or runs on with no probe left in it.
fn assert_command_is_free(tracer: &Recorder, ehbpf: &mut Child) {
    if ehbpf.stdout.as_mut().unwrap().read_exact(&mut [0]).is_ok() {
        let pid = fs::read_to_string(tracer.path("pid")).unwrap().trim().parse().unwrap();
        assert_untouched(tracer, pid, ehbpf);
    } else {
        assert!(!tracer.path("pid").exists());
    }
}

#[test]
fn a_recording() {
    let Some(tracer) = tracer().map(Recorder::trusted) else { return };
    let command = format!("record -o out/a.svg -o out/a.pb.gz {COMMAND}");
    kill_at_random(&tracer, 1, &command, |ehbpf| assert_command_is_free(&tracer, ehbpf));
}

#[test]
fn a_trace_of_a_command_or_a_process() {
    let Some(tracer) = tracer().map(Recorder::trusted) else { return };
    let mut killed = Vec::new();
    kill_at_random(&tracer, 2, &format!("trace {PROBES} -o out/a.pb.gz {COMMAND}"), |ehbpf| {
        assert_command_is_free(&tracer, ehbpf);
        killed.push(ehbpf.id());
    });
    let mut server = tracer.start_until_ready("exec ./calls serve 10");
    let command = format!("trace {PROBES} -o out/a.pb.gz -d 200ms -p {}", server.id());
    kill_at_random(&tracer, 3, &command, |ehbpf| {
        assert_untouched(&tracer, server.id(), &mut server);
        killed.push(ehbpf.id());
    });
    assert!(killed.into_iter().all(|pid| groups_of(pid).is_empty()));
    server.wait().unwrap();
}

#[test]
fn an_attachment() {
    let Some(tracer) = tracer().map(Recorder::trusted) else { return };
    let mut server = tracer.start_until_ready(
        "mkdir bpf; exec unshare --mount sh -c 'mount -t bpf bpf bpf; exec ./calls serve 10'",
    );
    let pins = format!("/proc/{}/cwd/bpf/maps", server.id());
    let command = format!("attach --pin {pins} -d 200ms -p {}", server.id());
    let count = || fs::read_dir(&pins).map_or(0, Iterator::count);
    kill_at_random(&tracer, 4, &command, |_| assert_untouched(&tracer, server.id(), &mut server));
    assert_eq!(count(), 0);
    // The last kill comes at a moment when there are sure to be pins.
    let mut ehbpf =
        tracer.start_until_ready(&format!("exec $EHBPF {command}").replace("200ms", "5m"));
    ehbpf.kill().unwrap();
    ehbpf.wait().unwrap();
    assert!(count() > 0);
    tracer.succeed(&format!("$EHBPF {command}"));
    assert_eq!(count(), 0);
    server.wait().unwrap();
}

#[test]
fn an_agent() {
    let Some(tracer) = tracer().map(Recorder::trusted) else { return };
    let command = "agent -F 999 --interval 100ms --output-dir out --metrics-addr off -- ./usdt 400";
    kill_at_random(&tracer, 5, command, |ehbpf| {
        // The output pipe closes when the command exits.
        ehbpf.stdout.take().unwrap().read_to_end(&mut Vec::new()).unwrap();
    });
    assert!(tracer.succeed("$EHBPF report out -o -").contains(";main;serve"));
}

#[test]
fn a_compilation() {
    let Some(tracer) = tracer().map(Recorder::trusted) else { return };
    for (seed, output) in [(6, ""), (7, "-o out")] {
        kill_at_random(&tracer, seed, &format!("compile calls names leaks waits {output}"), |_| {});
    }
}

/// strace kills ehbpf at each system call, since a random moment seldom falls between two of them.
#[test]
fn each_step_of_replacing_a_file() {
    let Some(tracer) = tracer().map(Recorder::trusted) else { return };
    if !tracer.run("strace -V").status.success() {
        return skip("it needs strace");
    }
    for output in ["-o out/calls.ehbpf", ""] {
        let compile = format!("$EHBPF compile --no-chunks calls {output}");
        tracer.succeed(&format!("mkdir -p out; {compile}"));
        for (call, when, temporary_files) in
            [("write", 1, 0), ("linkat", 1, 0), ("linkat", 2, 0), ("/^rename", 1, 1)]
        {
            let inject = format!("-e inject={call}:signal=KILL:when={when}");
            let script = format!("strace -f -o /dev/null {inject} {compile}; echo $?");
            assert!(tracer.run(&script).stdout.ends_with(b"137\n"), "{script}");
            assert_files_are_whole(&tracer);
            let count = || tracer.succeed("find . -name '.ehbpf*'").lines().count();
            assert_eq!(count(), temporary_files, "{script}");
            tracer.succeed(&compile);
            assert_eq!(count(), 0, "{script}");
        }
    }
}

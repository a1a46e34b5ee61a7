//! Allocators that the target loads after the recording has begun.

use ehbpf_verifier_tests::machine::skip;

use super::allocators::assert_exact;
use super::*;

#[test]
fn by_preloading() {
    let Some(tracer) = leak_tracer() else { return };
    assert_leaked(&trace(&tracer, "--leaks -- env LD_PRELOAD=libjemalloc.so.2 ./leak"), 12345);
}

/// There are far more stacks than could be sent to user space while the tables are compiled.
#[test]
fn behind_a_script_with_whole_stacks_from_the_first() {
    let Some(tracer) = leak_tracer() else { return };
    assert_exact(&tracer, "./wrapper libtcmalloc_minimal.so.4 ./standard 50000");
    assert_exact(&tracer, "./wrapper '' ./standard-static 50000");
}

#[test]
fn in_a_program_that_is_started_in_any_way() {
    let Some(tracer) = leak_tracer() else { return };
    let commands = [
        "./starter spawn ./standard-static",
        "./starter fexecve ./standard-musl-static",
        "./starter execveat standard-musl",
        "./starter-go ./jemalloc-prefixed",
        "./starter syscall ./jemalloc-built-in",
    ];
    assert_exact(&tracer, &format!("sh -ec '{}'", commands.join("; ")));
}

#[test]
fn in_many_processes_at_once() {
    let Some(tracer) = leak_tracer() else { return };
    let each = "./mimalloc & ./jemalloc & ./standard-static &";
    assert_exact(&tracer, &format!("sh -c 'for i in 1 2 3 4; do {each} done; wait'"));
}

#[test]
fn in_a_process_whose_parent_has_exited() {
    let Some(tracer) = leak_tracer() else { return };
    // The orphan starts its program when another process has already brought the allocator in.
    let orphan = "mkfifo go; ( (read _ <go; ./mimalloc) & ) | { ./mimalloc; echo >go; cat; }";
    assert_exact(&tracer, &format!("sh -c '{orphan}'"));
}

#[test]
fn by_dlopen() {
    let Some(tracer) = leak_tracer() else { return };
    assert_exact(&tracer, "./starter dlopen ./libplugin.so");

    let mut process = tracer.start_until_ready("exec ./starter dlopen-later ./libplugin.so");
    let command = format!("exec $TRACE --leaks -p {}", process.id());
    let ehbpf = tracer.start_until_stderr_has(&command, "");
    assert!(process.wait().unwrap().success());
    assert_leaked(&tracer.read_as(ehbpf.wait_with_output().unwrap(), 0, Recorded::weighted), 4321);
}

#[test]
fn under_a_debugger() {
    let Some(tracer) = leak_tracer() else { return };
    if !tracer.run("strace -V").status.success() {
        return skip("it needs strace");
    }
    // A debugged thread waits by spinning. If another test removes a uprobe just then, ours can't be
    // set in time, and the leaks are rightly reported as unknown.
    let attempt = |_| trace(&tracer, "--leaks -- strace -f -e trace=none -o /dev/null ./jemalloc");
    let traced = (0..4).map(attempt).find(|it| !it.stderr.contains("ran before it had probes"));
    let traced = traced.expect("the allocator never got its probes in time");
    assert_leaked(&traced, declared_leaks(&traced.stdout));
}

/// Breakpoints at the first program's offsets would crash the second.
#[test]
fn in_a_file_that_is_overwritten() {
    let Some(tracer) = leak_tracer() else { return };
    let script = "for it in standard-static jemalloc-prefixed; do cp $it a; ./a; done";
    let traced = trace(&tracer, &format!("--leaks -- sh -ec '{script}'"));
    // The first program's names may be gone with its contents, but its blocks are under its name.
    let (all, second) =
        (declared_leaks(&traced.stdout), declared_leaks(traced.stdout.lines().last().unwrap()));
    assert!(traced.count(|stack| stack.starts_with("a;")) >= all, "{:#?}", traced.stacks);
    let is_second = |stack: &str| stack.contains(";leaky;_rjem_");
    assert_eq!(traced.count(is_second), second, "{:#?}", traced.stacks);
}

#[test]
fn in_more_programs_than_keep_their_probes() {
    let Some(tracer) = leak_tracer() else { return };
    tracer.succeed("for i in $(seq 35); do cp standard-musl-static copy-$i; done");
    assert_exact(&tracer, "sh -ec 'for i in $(seq 35) 1; do ./copy-$i; done'");
}

/// ehbpf can't pause a process before it starts a static program by a raw `execve` system call.
#[test]
fn one_that_ran_before_its_probes_is_said_to_be_unknown() {
    let Some(tracer) = leak_tracer() else { return };
    let traced = trace(&tracer, "--leaks -- ./starter syscall ./standard-static");
    if traced.count_with(";leaky;") != declared_leaks(&traced.stdout) {
        traced.assert_stderr_has("standard-static are unknown");
        assert_eq!(traced.stats["unwatched_allocators"].as_array().unwrap().len(), 1);
    }
    assert_eq!(traced.count_with(";tidy;"), 0, "{:#?}", traced.stacks);
}

#[test]
fn in_a_container() {
    let Some(tracer) = leak_tracer() else { return };
    tracer.succeed(
        "mkdir -p root/app; cp jemalloc standard-static starter root/app
        cp -L --parents $(ldd jemalloc | grep -o '/[^ ]*') root",
    );
    let enter = "unshare --mount --pid --fork --root root --wd /app";
    let script = format!("{enter} /app/jemalloc; {enter} ./starter spawn ../app/standard-static");
    assert_exact(&tracer, &format!("sh -ec '{script}'"));
}

#[test]
fn a_program_that_changes_its_user_is_said_to_be_unknown() {
    let Some(tracer) = leak_tracer() else { return };
    if tracer.succeed("findmnt -no OPTIONS -T .").contains("nosuid") {
        return skip("it needs a temporary directory that is not mounted nosuid");
    }
    tracer.succeed("chmod u+s standard");
    assert_exact(&tracer, "env ./standard");
    tracer.succeed("chown nobody standard; chmod u+s standard");
    trace(&tracer, "--leaks -- env ./standard")
        .assert_stderr_has("standard are unknown: the kernel");
}

#[test]
fn a_command_goes_on_while_we_are_stopped() {
    let Some(tracer) = leak_tracer() else { return };
    let script = "kill -STOP $PPID; ./jemalloc; kill -CONT $PPID";
    let traced = trace(&tracer, &format!("--leaks -- sh -ec '{script}'"));
    assert_eq!(traced.count_with(";leaky;"), 0, "{:#?}", traced.stacks);
    traced.assert_stderr_has("libjemalloc.so.2 are unknown");
}

/// Each kill comes while the command is held, or is about to be.
#[test]
fn a_held_command_goes_on_when_we_are_killed() {
    let Some(tracer) = leak_tracer() else { return };
    for milliseconds in [0, 2, 5, 10, 20, 40, 80] {
        let script = "echo; ./jemalloc && ./standard-static && ./tcmalloc && echo finished";
        let command = format!("exec $TRACE --leaks --no-cache -- sh -c '{script}'");
        let mut ehbpf = tracer.start_until_ready(&command);
        std::thread::sleep(std::time::Duration::from_millis(milliseconds));
        ehbpf.kill().unwrap();
        assert!(ehbpf.wait_with_output().unwrap().stdout.ends_with(b"finished\n"));
    }
    // This run removes the events that the killed runs left.
    assert_exact(&tracer, "./standard");
}

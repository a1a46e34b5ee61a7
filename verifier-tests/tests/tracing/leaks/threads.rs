//! Probes on a process with more threads than we may have descriptors.

use ehbpf_verifier_tests::machine::locked_directory;

use super::*;

const THREADS: u64 = 20_000;

fn trace_crowd(probes: &str) -> Option<Recorded> {
    let tracer = leak_tracer()?;
    // Two such processes at once would need more pids than the default limit of 32,768.
    let (_, _lock) = locked_directory("crowd");
    let mut crowd = tracer.start_until_ready(&format!("exec ./crowd {THREADS}"));
    let command = format!("exec prlimit --nofile=1024 $TRACE {probes} -p {}", crowd.id());
    let ehbpf = tracer.start_until_stderr_has(&command, "");
    assert!(crowd.wait().unwrap().success());
    Some(tracer.read_as(ehbpf.wait_with_output().unwrap(), 0, Recorded::weighted))
}

/// The function is called by each hundredth thread, and by one child.
const CALLS: u64 = THREADS / 100 + 1;

#[test]
fn leaks() {
    let Some(traced) = trace_crowd("--leaks") else { return };
    assert_leaked(&traced, 10 * CALLS);
}

#[test]
fn several_probes() {
    let probes = "-e uprobe:./crowd:leaky -e uretprobe:./crowd:leaky -e uprobe:libc:malloc \
        -e uprobe:libc:fork";
    let Some(traced) = trace_crowd(probes) else { return };
    let hits = [";uprobe:./crowd:leaky", ";uretprobe:./crowd:leaky", ";leaky;malloc;", ":fork"];
    assert_eq!(hits.map(|it| traced.count_with(it)), [CALLS, CALLS, CALLS, 1], "{}", traced.stderr);
}

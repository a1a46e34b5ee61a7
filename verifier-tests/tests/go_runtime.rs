//! Live Go programs, across the runtime's switches of stacks. `GO=/path/to/go` tests another Go.

use std::process::Command;

use ehbpf_verifier_tests::machine::{ehbpf, is_root, raise_priority, skip};
use fancy_regex::Regex;

/// The scheduler itself calls the closure that a worker parks with.
const WORKER: &str = r"^runtime\.(goexit;runtime\.gcBgMarkWorker;|mcall;runtime\.park_m;runtime\.gcBgMarkWorker\.func1)";
const GROWING: &str = r"^runtime\.goexit;.*;runtime\.morestack;runtime\.newstack";
const CALL_INTO_C: &str = r"main\._Cfunc_call_back;runtime\.cgocall;runtime\.asmcgocall;";

#[test]
fn stacks_are_whole_across_every_switch() {
    if !is_root() {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("busy");
    let built = Command::new(std::env::var_os("GO").unwrap_or("go".into()))
        .args(["build", "-o"])
        .arg(&program)
        .arg("go/busy.go")
        .status();
    let Ok(status) = built else {
        return skip("it needs go; run scripts/test");
    };
    assert!(status.success());
    // Until the tables are loaded, a sample on a system stack is incomplete.
    raise_priority();

    let callback = format!(
        r"^runtime\.goexit;[^;]+;[^;]+;({CALL_INTO_C}call_back;backInGo;crosscall2;runtime\.cgocallback;[\w.;]+?;main\.backInGo;){{0,2}}{CALL_INTO_C}(call_back;)?spin_in_c"
    );
    // The work, the stacks that are judged, and what each of them must match.
    let cases = [
        ("collect", r"gcBgMarkWorker\.func", WORKER),
        ("schedule", r"runtime\.schedule;", r"^runtime\.(mcall|mstart|morestack);"),
        ("grow", r"runtime\.newstack;runtime\.copystack", GROWING),
        ("callback", "spin_in_c", &callback),
        ("clock", r"Since;.*nanotime1;", r"^runtime\.goexit;runtime\.main;main\.main;time\.Since;"),
        ("fault", r"runtime\.sigpanic", r"^runtime\.goexit;.*;main\.fault;runtime\.sigpanic"),
    ];
    for (work, select, expect) in cases {
        let output = Command::new(ehbpf())
            .args(["record", "--no-inlines", "-F", "4999", "-o", "-", "--"])
            .arg(&program)
            .arg(work)
            .env("XDG_CACHE_HOME", directory.path())
            .env_remove("SUDO_UID")
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        let folded = String::from_utf8_lossy(&output.stdout).replace(".abi0", "");
        let [select, expect] = [select, expect].map(|pattern| Regex::new(pattern).unwrap());
        let (mut early, mut samples, mut whole, mut judged) = (0, 0, 0, 0);
        for line in folded.lines() {
            let (stack, count) = line.rsplit_once(' ').unwrap();
            let count: u64 = count.parse().unwrap();
            let (_comm, stack) = stack.split_once(';').unwrap_or_default();
            if stack.starts_with("[incomplete: snapshot-cut]") {
                early += count;
                continue;
            }
            samples += count;
            if !stack.starts_with("[incomplete") {
                whole += count;
                if select.is_match(stack).unwrap() {
                    judged += count;
                    assert!(expect.is_match(stack).unwrap(), "{work}: {stack}");
                }
            }
        }
        // How many samples come before the tables are loaded depends on the machine's load.
        assert!(early * 4 < samples, "{work}:\n{folded}");
        assert!(judged > 0 && whole * 100 >= samples * 98, "{work}:\n{folded}");
    }
}

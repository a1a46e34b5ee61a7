//! The same totals on stock kernels, and with the targets and settings that the host must not have.

use ehbpf_verifier_tests::guest::{Guest, arm64_root};

use super::*;
use crate::recording::recorded::part;
use crate::recording::recorder::files_in;

#[test]
fn on_linux_6_1() {
    check(Guest::new("6.1"), || PROGRAMS.clone());
}

#[test]
fn on_linux_6_12() {
    check(Guest::new("6.12"), || PROGRAMS.clone());
}

#[test]
#[ignore = "takes minutes"]
fn on_aarch64() {
    for version in ["6.1", "6.12-16k"] {
        let guest = Guest::arm64(version).map(|guest| guest.timeout(3600));
        check(guest, || build("totals", Some(arm64_root())));
    }
}

fn check(guest: Option<Guest>, programs: impl FnOnce() -> PathBuf) {
    let Some(guest) = guest else { return };
    let guest = files_in(&programs()).fold(guest, Guest::file);
    let printed = guest.with_ehbpf().steady_clock().run(include_str!("guests.sh"));
    let counted = |name| Recorded::from_guest(&printed, name, Recorded::new);
    let weighted = |name| Recorded::from_guest(&printed, name, Recorded::weighted);

    let threads = counted("threads");
    for half in ["first", "second"] {
        assert_through(&threads, half, 140..=260);
    }
    cpu_time::assert_covered(&threads, 1800);
    cpu_time::assert_lives(&weighted("lives"), part(&printed, "lives.printed"), 1000);
    cpu_time::assert_titles(&counted("titles"), 15);

    blocked::assert_asleep(&weighted("asleep"), 2_000_000);
    let machine = weighted("machine");
    assert_through(&machine, "stuck", 2_000_000..=3_000_000);
    assert_through(&machine, "kthreadd_[k]", 500_000..=750_000);

    for name in ["states", "exe", "cgroup"] {
        stacks::assert_states(&counted(name));
    }
    cpu_time::assert_covered(&counted("busy"), 500);

    // That warning comes with the tracepoint that slows other processes down.
    assert!(!threads.said.contains("slower in every process"), "{}", threads.said);

    let limited = counted("limited");
    cpu_time::assert_covered(&limited, 500);
    assert!(limited.stats["cpu_time"]["skipped"].as_u64().unwrap() > 300, "{}", limited.stats);
    let throttled = counted("throttled");
    assert_eq!(throttled.stats["cpu_time"]["shortfall"], "throttled", "{}", throttled.said);
    throttled.assert_said("of the CPU time is missing from the profile: the kernel throttled");
}

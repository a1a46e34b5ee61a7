//! The capabilities that stand in for root, and what to say when one is missing.

use rustix::thread::{CapabilitySet as Set, capabilities};

use super::setting;

/// To load our programs and attach them.
pub const RECORD: Set = Set::BPF.union(Set::PERFMON);
/// To read the mappings and the files of other users' processes.
pub const OTHER_USERS: Set = Set::SYS_PTRACE.union(Set::DAC_READ_SEARCH);
/// All that a user may have been told to give us. A command that we start gets none of them.
pub const ALL: Set = RECORD
    .union(OTHER_USERS)
    .union(Set::CHECKPOINT_RESTORE)
    .union(Set::DAC_OVERRIDE)
    .union(Set::IPC_LOCK)
    .union(Set::SYSLOG)
    .union(Set::SYS_ADMIN)
    .union(Set::SYS_NICE);

/// The kernel takes the first of a pair in place of the second.
const STAND_INS: [(Set, Set); 2] = [
    (Set::SYS_ADMIN, RECORD.union(Set::CHECKPOINT_RESTORE)),
    (Set::DAC_OVERRIDE, Set::DAC_READ_SEARCH),
];

pub fn held() -> Set {
    capabilities(None).map_or(Set::empty(), |sets| sets.effective)
}

pub fn missing(needed: Set) -> Set {
    let held = held();
    let implied = STAND_INS.into_iter().filter(|&(wider, _)| held.contains(wider));
    implied.fold(needed - held, |missing, (_, narrower)| missing - narrower)
}

/// As in `CAP_BPF, CAP_PERFMON and CAP_SYSLOG`.
pub fn names(set: Set) -> String {
    let mut names: Vec<String> = set.iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
    names.sort();
    let last = names.pop().unwrap_or_default();
    if names.is_empty() { last } else { format!("{} and {last}", names.join(", ")) }
}

/// What to do when the kernel has refused something that takes these capabilities.
pub fn remedy(needed: Set) -> String {
    let missing = missing(needed);
    if missing.is_empty() {
        "run this outside any container, user namespace, seccomp filter or security policy that forbids it"
            .to_owned()
    } else if rustix::process::geteuid().is_root() {
        let names = names(missing);
        format!(
            "run this with sudo on the host, or have the container or the service grant {names}"
        )
    } else {
        format!("run this with sudo, or with {}", names(missing))
    }
}

/// The remedy when `perf_event_open` is refused. Debian and Ubuntu add levels at which `CAP_PERFMON`
/// won't do.
pub fn perf_remedy() -> String {
    match setting("perf_event_paranoid") {
        Some(level @ 3..) if !held().contains(Set::SYS_ADMIN) => format!(
            "kernel.perf_event_paranoid is {level}, so lower it with \
             `sudo sysctl kernel.perf_event_paranoid=2`, or {}",
            remedy(Set::SYS_ADMIN)
        ),
        _ => remedy(Set::PERFMON),
    }
}

/// The remedy when perf's rings are refused, since they count as locked memory.
pub fn locked_memory_remedy() -> String {
    format!("raise `ulimit -l` or kernel.perf_event_mlock_kb, or {}", remedy(Set::IPC_LOCK))
}

/// What to do when the kernel hides its addresses.
pub fn kernel_names_remedy() -> String {
    match setting("kptr_restrict") {
        Some(2..) => "show them with `sudo sysctl kernel.kptr_restrict=1`".to_owned(),
        _ => remedy(Set::SYSLOG),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_as_a_list() {
        assert_eq!(names(Set::SYSLOG), "CAP_SYSLOG");
        assert_eq!(names(RECORD | Set::SYSLOG), "CAP_BPF, CAP_PERFMON and CAP_SYSLOG");
    }
}

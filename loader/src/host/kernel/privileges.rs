//! The capabilities that we need when we aren't root, and the remedy to suggest when one is
//! missing.

use rustix::thread::{CapabilitySet as Set, capabilities};

use super::setting;

/// The capabilities needed to load and attach our BPF programs.
pub const RECORD: Set = Set::BPF.union(Set::PERFMON);
/// The capabilities needed to read the mappings and the files of other users' processes.
pub const OTHER_USERS: Set = Set::SYS_PTRACE.union(Set::DAC_READ_SEARCH);
/// Every capability that we may advise a user to grant us. A command that we start gets none of
/// them.
pub const ALL: Set = RECORD
    .union(OTHER_USERS)
    .union(Set::CHECKPOINT_RESTORE)
    .union(Set::DAC_OVERRIDE)
    .union(Set::IPC_LOCK)
    .union(Set::SYSLOG)
    .union(Set::SYS_ADMIN)
    .union(Set::SYS_NICE);

/// In each pair, the kernel accepts the first capability in place of any of the second set.
const IMPLIED_CAPABILITIES: [(Set, Set); 2] = [
    (Set::SYS_ADMIN, RECORD.union(Set::CHECKPOINT_RESTORE)),
    (Set::DAC_OVERRIDE, Set::DAC_READ_SEARCH),
];

pub fn held() -> Set {
    capabilities(None).map_or(Set::empty(), |sets| sets.effective)
}

pub fn missing(needed: Set) -> Set {
    let held = held();
    let implied = IMPLIED_CAPABILITIES.into_iter().filter(|&(wider, _)| held.contains(wider));
    implied.fold(needed - held, |missing, (_, narrower)| missing - narrower)
}

/// Formats a set of capabilities as a list: `CAP_BPF, CAP_PERFMON and CAP_SYSLOG`.
pub fn names(set: Set) -> String {
    let mut names: Vec<String> = set.iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
    names.sort();
    let last = names.pop().unwrap_or_default();
    if names.is_empty() { last } else { format!("{} and {last}", names.join(", ")) }
}

/// Returns the remedy for a refused operation that needs these capabilities.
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

/// Returns the remedy for a refused `perf_event_open`. Debian and Ubuntu add levels of
/// `perf_event_paranoid` at which `CAP_PERFMON` is not enough.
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

/// Returns the remedy for a refused perf ring buffer, which counts as locked memory.
pub fn locked_memory_remedy() -> String {
    format!("raise `ulimit -l` or kernel.perf_event_mlock_kb, or {}", remedy(Set::IPC_LOCK))
}

/// Returns the remedy for a kernel that hides its symbols' addresses.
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

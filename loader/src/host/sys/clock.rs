//! The kernel's monotonic clock, which BPF and perf's records use.

use std::sync::LazyLock;

use rustix::time::{ClockId, clock_gettime};

pub const SECOND_NS: i64 = 1_000_000_000;

/// The offset of our time namespace. It shifts the clock that we read, but not the one that BPF
/// reads.
static OWN_OFFSET: LazyLock<i64> = LazyLock::new(|| offset_ns("self").unwrap_or(0));

pub fn monotonic_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    (now.tv_sec * SECOND_NS + now.tv_nsec - *OWN_OFFSET) as u64
}

/// Returns how far a process's monotonic clock is ahead of the kernel's. `process` is its name in
/// `/proc`: a pid, or `self`.
pub fn offset_ns(process: impl std::fmt::Display) -> Option<i64> {
    let text = std::fs::read_to_string(format!("/proc/{process}/timens_offsets")).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix("monotonic"))?;
    let mut numbers = line.split_whitespace().map(|number| number.parse::<i64>().ok());
    numbers.next()??.checked_mul(SECOND_NS)?.checked_add(numbers.next()??)
}

//! Keeps any number of perf events open with few descriptors.
//!
//! Only an event on a thread gives that thread's children their breakpoints, so a target that is
//! already running needs one for each thread. A mapping of an event holds it open as a descriptor
//! does, and doesn't count towards `ulimit -n`.

use std::os::fd::AsFd;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::sys::memory::SharedMemory;
use crate::sys::perf::Event;

/// A mapping takes a page of locked memory, which a small target is spared.
const MAX_DESCRIPTORS: usize = 64;
/// Left for our own heap, stacks and files.
const SPARE_MAPPINGS: usize = 4096;
const USUAL_MAX_MAP_COUNT: usize = 65_530;

static KEPT: AtomicUsize = AtomicUsize::new(0);
static MAX_MAPPINGS: LazyLock<usize> = LazyLock::new(|| {
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").ok();
    let limit = limit.and_then(|text| text.trim().parse().ok());
    limit.unwrap_or(USUAL_MAX_MAP_COUNT).saturating_sub(SPARE_MAPPINGS)
});

/// The event is closed on drop.
pub enum KeptEvent {
    Descriptor { _event: Event },
    Mapping { _page: SharedMemory },
}

impl KeptEvent {
    /// It keeps the descriptor if there is no room for a mapping.
    pub fn new(event: Event) -> Self {
        let kept = KEPT.fetch_add(1, Ordering::Relaxed);
        let map = || SharedMemory::map(event.as_fd(), rustix::param::page_size());
        match (kept >= MAX_DESCRIPTORS && kept < *MAX_MAPPINGS).then(map) {
            Some(Ok(_page)) => Self::Mapping { _page },
            _ => Self::Descriptor { _event: event },
        }
    }
}

impl Drop for KeptEvent {
    fn drop(&mut self) {
        KEPT.fetch_sub(1, Ordering::Relaxed);
    }
}

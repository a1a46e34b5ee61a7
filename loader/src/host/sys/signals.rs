//! Records the times at which signals arrive, which may be long before we check for them.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::monotonic_ns;

/// When the first and the last signal arrived, on the monotonic clock. Both are 0 before any
/// signal.
#[derive(Default)]
pub struct Arrivals {
    pub first: AtomicU64,
    pub last: AtomicU64,
}

pub fn note_arrivals(signal: i32, arrivals: Arc<Arrivals>) -> io::Result<()> {
    // The first reading of the clock opens a file, which a handler must not do.
    monotonic_ns();
    let handler = move || {
        let now = monotonic_ns();
        let _ = arrivals.first.compare_exchange(0, now, Ordering::SeqCst, Ordering::SeqCst);
        arrivals.last.store(now, Ordering::SeqCst);
    };
    // SAFETY: the handler only reads the clock and stores to atomics.
    unsafe { signal_hook::low_level::register(signal, handler) }.map(drop)
}

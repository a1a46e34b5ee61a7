//! Tidies the terminal at once when a signal comes.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::low_level::{emulate_default_handler, register};

/// From now on, `signal` first writes `text` to standard error if `is_due`, which it clears.
pub fn write_before_signal(signal: i32, text: String, is_due: Arc<AtomicBool>) -> io::Result<()> {
    let handler = move || {
        if is_due.swap(false, Ordering::SeqCst) {
            let _ = rustix::io::write(io::stderr(), text.as_bytes());
        }
        let _ = emulate_default_handler(signal);
    };
    // SAFETY: the handler only makes system calls, and neither allocates nor locks.
    unsafe { register(signal, handler) }.map(drop)
}

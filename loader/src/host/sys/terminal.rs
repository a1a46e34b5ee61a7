//! Restores the terminal from a signal handler, before the signal takes its default action.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::low_level::{emulate_default_handler, register};

/// Installs a handler for `signal`. If `is_due` is set, the handler clears it and writes `text` to
/// standard error. It then takes the signal's default action.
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

//! Messages to the user on standard error.
//!
//! A recording must keep draining its ring buffers even while nobody reads standard error. So its
//! messages are buffered until they can be written without blocking.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pipe::PIPE_BUF;

use crate::host::text::terminal_safe;

/// Erases the terminal's current line, so that other text can be written there.
pub const ERASE_LINE: &str = "\r\x1b[K";
const MORE_DESCRIPTORS: &str = "; raise the limit on descriptors with `ulimit -n`";
const MAX_BUFFERED_BYTES: usize = 1 << 20;
/// How long a message waits for a terminal that is busy with another process's write.
const BUSY_TERMINAL_TIMEOUT: Duration = Duration::from_millis(100);
/// How long [`flush`] waits for a reader once a signal has told us to exit.
const LAST_TIMEOUT: Duration = Duration::from_secs(2);
const LONG_WAIT: Duration = Duration::from_secs(1);

static BUFFER: Mutex<MessageBuffer> =
    Mutex::new(MessageBuffer { bytes: VecDeque::new(), left_out: 0, signalled: None });

struct MessageBuffer {
    bytes: VecDeque<u8>,
    /// How many messages were dropped because `bytes` was full.
    left_out: u64,
    /// Whether a signal has told us to exit. This is `None` until [`start_buffering`] is called.
    signalled: Option<Arc<AtomicBool>>,
}

/// Prints a message on standard error. Control characters are escaped, and write errors are
/// ignored.
pub fn say(message: impl Display) {
    let lines: Vec<String> = message.to_string().lines().map(terminal_safe).collect();
    let text = format!("ehbpf: {}\n", lines.join("\n"));
    let mut buffer = lock_buffer();
    if buffer.signalled.is_none() {
        let _ = io::stderr().write_all(text.as_bytes());
        return;
    }
    let timeout = if buffer.bytes.is_empty() { BUSY_TERMINAL_TIMEOUT } else { Duration::ZERO };
    if buffer.bytes.len() < MAX_BUFFERED_BYTES {
        buffer.bytes.extend(text.as_bytes());
    } else {
        buffer.left_out += 1;
    }
    buffer.write(timeout);
}

pub fn warn(message: impl Display) {
    let text = message.to_string();
    let lacks_remedy = text.contains(&no_descriptors()) && !text.contains("ulimit -n");
    say(format_args!("warning: {text}{}", if lacks_remedy { MORE_DESCRIPTORS } else { "" }));
}

/// Runs `work`, and prints `message` if that takes long enough for a person to wonder.
pub fn say_if_slow<T>(message: Option<&str>, work: impl FnOnce() -> T) -> T {
    let Some(message) = message else { return work() };
    let (done, is_done) = mpsc::channel::<()>();
    thread::scope(|scope| {
        // If no thread can be started, the only loss is the message.
        let _ = thread::Builder::new().spawn_scoped(scope, move || {
            if is_done.recv_timeout(LONG_WAIT) == Err(mpsc::RecvTimeoutError::Timeout) {
                say(message);
            }
        });
        let _done = done;
        work()
    })
}

/// Prints the error that a command failed with.
pub fn fail(error: &anyhow::Error) {
    say(format_args!("error: {}", describe(error)));
}

/// Formats an error with its causes, in the same way for the command and for the library.
pub fn describe(error: &anyhow::Error) -> String {
    let (text, cause) = (format!("{error:#}"), no_descriptors());
    let mend = |line: &str| match line.split_once(&cause) {
        // Any call that opens a descriptor may fail with `EMFILE`, and the remedy that usually
        // comes with that call's errors is then wrong.
        Some((what, _)) => format!("{what}{cause}{MORE_DESCRIPTORS}"),
        None => line.to_owned(),
    };
    Vec::from_iter(text.lines().map(mend)).join("\n")
}

fn no_descriptors() -> String {
    io::Error::from(rustix::io::Errno::MFILE).to_string()
}

/// Makes all later messages non-blocking, so [`flush`] must be called before we exit. Returns a
/// flag that the caller must set when a signal tells us to exit.
pub fn start_buffering() -> Arc<AtomicBool> {
    lock_buffer().signalled.get_or_insert_default().clone()
}

/// Writes as much of the buffered text as it can without blocking.
pub fn catch_up() {
    lock_buffer().write(Duration::ZERO);
}

/// Waits until all buffered text has been written. After a signal, it gives up on a stalled reader.
pub fn flush() {
    let mut buffer = lock_buffer();
    while !buffer.write(LAST_TIMEOUT) {
        if buffer.signalled.as_ref().is_some_and(|flag| flag.load(Ordering::SeqCst)) {
            return;
        }
    }
}

/// Waits up to `timeout` for standard error, and returns whether a short write would now finish, or
/// fail, without blocking.
pub fn has_room_within(timeout: Duration) -> bool {
    let stream = io::stderr();
    let mut watched = [PollFd::new(&stream, PollFlags::OUT)];
    poll(&mut watched, Timespec::try_from(timeout).ok().as_ref()) == Ok(1)
}

fn lock_buffer() -> MutexGuard<'static, MessageBuffer> {
    BUFFER.lock().unwrap_or_else(PoisonError::into_inner)
}

impl MessageBuffer {
    /// Writes the buffered text, and returns whether all of it was written.
    fn write(&mut self, timeout: Duration) -> bool {
        while !self.bytes.is_empty() {
            if !has_room_within(timeout) {
                return false;
            }
            let piece = Vec::from_iter(self.bytes.drain(..self.bytes.len().min(PIPE_BUF)));
            let _ = io::stderr().write_all(&piece);
            if self.bytes.is_empty() && self.left_out > 0 {
                let count = std::mem::take(&mut self.left_out);
                let text = format!(
                    "ehbpf: warning: {count} messages are left out, since standard error wasn't read\n"
                );
                self.bytes.extend(text.as_bytes());
            }
        }
        true
    }
}

//! What we say on standard error.
//!
//! A recording must go on emptying its rings while nobody reads that. So its messages are held
//! back until there is room for them.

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

/// Makes way for other text on a terminal.
pub const ERASE_LINE: &str = "\r\x1b[K";
const MORE_DESCRIPTORS: &str = "; raise the limit on descriptors with `ulimit -n`";
const MAX_HELD_BYTES: usize = 1 << 20;
/// For a terminal that is busy with another's write.
const MOMENT: Duration = Duration::from_millis(100);
/// How long the last messages wait once a signal has told us to end.
const LAST_TIMEOUT: Duration = Duration::from_secs(2);
const LONG_WAIT: Duration = Duration::from_secs(1);

static HELD: Mutex<Held> =
    Mutex::new(Held { bytes: VecDeque::new(), left_out: 0, signalled: None });

struct Held {
    bytes: VecDeque<u8>,
    /// Messages that found `bytes` full.
    left_out: u64,
    /// `None` until [`never_wait`].
    signalled: Option<Arc<AtomicBool>>,
}

/// The text may hold anything, and nobody need be listening.
pub fn say(message: impl Display) {
    let lines: Vec<String> = message.to_string().lines().map(terminal_safe).collect();
    let text = format!("ehbpf: {}\n", lines.join("\n"));
    let mut held = held();
    if held.signalled.is_none() {
        let _ = io::stderr().write_all(text.as_bytes());
        return;
    }
    let timeout = if held.bytes.is_empty() { MOMENT } else { Duration::ZERO };
    if held.bytes.len() < MAX_HELD_BYTES {
        held.bytes.extend(text.as_bytes());
    } else {
        held.left_out += 1;
    }
    held.write(timeout);
}

pub fn warn(message: impl Display) {
    let text = message.to_string();
    let lacks_remedy = text.contains(&no_descriptors()) && !text.contains("ulimit -n");
    say(format_args!("warning: {text}{}", if lacks_remedy { MORE_DESCRIPTORS } else { "" }));
}

/// Does `work`, and says `message` if that takes long enough for a person to wonder.
pub fn say_if_slow<T>(message: Option<&str>, work: impl FnOnce() -> T) -> T {
    let Some(message) = message else { return work() };
    let (done, is_done) = mpsc::channel::<()>();
    thread::scope(|scope| {
        // With no thread to spare, the wait only goes unexplained.
        let _ = thread::Builder::new().spawn_scoped(scope, move || {
            if is_done.recv_timeout(LONG_WAIT) == Err(mpsc::RecvTimeoutError::Timeout) {
                say(message);
            }
        });
        let _done = done;
        work()
    })
}

/// Says why a command has failed.
pub fn fail(error: &anyhow::Error) {
    say(format_args!("error: {}", describe(error)));
}

/// An error with its causes, as the command and the library both give it.
pub fn describe(error: &anyhow::Error) -> String {
    let (text, cause) = (format!("{error:#}"), no_descriptors());
    let mend = |line: &str| match line.split_once(&cause) {
        // Any call that makes a descriptor may meet the limit, and its usual advice is then wrong.
        Some((what, _)) => format!("{what}{cause}{MORE_DESCRIPTORS}"),
        None => line.to_owned(),
    };
    Vec::from_iter(text.lines().map(mend)).join("\n")
}

fn no_descriptors() -> String {
    io::Error::from(rustix::io::Errno::MFILE).to_string()
}

/// From now on no message waits for a reader, and [`flush`] is due before we exit. The flag is to
/// be set when a signal tells us to end.
pub fn never_wait() -> Arc<AtomicBool> {
    held().signalled.get_or_insert_default().clone()
}

/// Writes as much of what is held back as there is room for now.
pub fn catch_up() {
    held().write(Duration::ZERO);
}

/// Waits until all that is held back has been written, but not for long after a signal.
pub fn flush() {
    let mut held = held();
    while !held.write(LAST_TIMEOUT) {
        if held.signalled.as_ref().is_some_and(|flag| flag.load(Ordering::SeqCst)) {
            return;
        }
    }
}

/// Whether a short write would go through, or fail, without waiting.
pub fn has_room_within(timeout: Duration) -> bool {
    let stream = io::stderr();
    let mut watched = [PollFd::new(&stream, PollFlags::OUT)];
    poll(&mut watched, Timespec::try_from(timeout).ok().as_ref()) == Ok(1)
}

fn held() -> MutexGuard<'static, Held> {
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Held {
    /// Says whether all is written.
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

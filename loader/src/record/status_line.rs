//! A line on the terminal that says how a recording is going.
//!
//! The profiled command writes to the same terminal, and we never see what. So the line has the
//! bottom row to itself, outside the region that scrolls, and the cursor is put back where it was.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::termios::{LocalModes, isatty, tcgetattr, tcgetpgrp, tcgetwinsize};
use signal_hook::consts::{SIGQUIT, SIGTSTP, SIGWINCH};

use super::stop_condition::{StopCondition, is_ignored};
use super::summary::percentage;
use crate::count::Progress;
use crate::host::messages::ERASE_LINE;
use crate::host::messages::has_room_within;
use crate::host::sys::terminal::write_before_signal;
use crate::host::text::with_commas;

const INTERVAL: Duration = Duration::from_millis(500);
/// Resets the scrolling region, and moves the cursor down and back up, which ensures that there is
/// a row below it.
const MAKE_ROOM: &str = "\x1b7\x1b[r\x1b8\x1bD\x1b[A";
const ERASE_BOTTOM_ROW: &str = "\x1b7\x1b[r\x1b[9999;1H\x1b[m\x1b[2K\x1b8";
const ERASE_BELOW_CURSOR: &str = "\x1b7\x1b[m\x1b[E\x1b[J\x1b8";
/// The width that is assumed for a terminal that doesn't know its size.
const USUAL_COLUMNS: usize = 80;

pub struct StatusLine {
    /// The word for what is counted, such as "sample".
    noun: &'static str,
    place: Position,
    due: Instant,
    is_drawn: Arc<AtomicBool>,
}

#[derive(Clone, Copy)]
enum Position {
    BottomRow,
    /// The cursor's own row. This works without the terminal's size, but only if nothing else
    /// writes to it.
    AtCursor,
}

impl StatusLine {
    /// Returns a status line, or `None` unless standard error is a terminal that can show one.
    pub fn new(noun: &'static str, stop_condition: &StopCondition) -> Option<Self> {
        if !isatty(io::stderr()) || std::env::var_os("TERM").is_some_and(|name| name == "dumb") {
            return None;
        }
        let place = match size() {
            (0, _) | (_, 0) if stop_condition.has_command() => return None,
            (0, _) | (_, 0) => Position::AtCursor,
            _ => Position::BottomRow,
        };
        let is_drawn = Arc::<AtomicBool>::default();
        // SIGINT, SIGTERM and SIGHUP are not handled here, since they stop the recording cleanly.
        for signal in [SIGTSTP, SIGQUIT].into_iter().filter(|&signal| !is_ignored(signal)) {
            write_before_signal(signal, place.eraser().into(), is_drawn.clone()).ok()?;
        }
        if matches!(place, Position::BottomRow) {
            // A resize leaves the line in some other row, where output would soon run into it.
            let eraser = [MAKE_ROOM, ERASE_BELOW_CURSOR].concat();
            write_before_signal(SIGWINCH, eraser, is_drawn.clone()).ok()?;
        }
        Some(Self { noun, place, due: Instant::now() + INTERVAL, is_drawn })
    }

    /// Returns the time until the line should be drawn again.
    pub fn timeout(&self) -> Duration {
        self.due.saturating_duration_since(Instant::now())
    }

    pub fn update(&mut self, elapsed: Duration, progress: impl FnOnce() -> Progress) {
        if !self.timeout().is_zero() {
            return;
        }
        self.due = Instant::now() + INTERVAL;
        // Skip this update if the write would block and keep us from the rings: after Ctrl-S, or
        // during another process's write.
        if !has_room_within(Duration::ZERO) {
            return;
        }
        let (rows, columns) = size();
        let is_cramped = matches!(self.place, Position::BottomRow) && rows < 3;
        if is_cramped || !is_ours_to_draw_on() {
            return self.erase();
        }
        let mut text = describe(self.noun, &progress(), elapsed);
        // Stay out of the last column, where some terminals wrap.
        text.truncate(if columns == 0 { USUAL_COLUMNS } else { columns.into() } - 1);
        self.is_drawn.store(true, Ordering::SeqCst);
        write(&match self.place {
            Position::AtCursor => format!("{ERASE_LINE}{text}"),
            // The scrolling region is set each time, since the command may have reset it.
            Position::BottomRow => format!(
                "{MAKE_ROOM}\x1b7\x1b[1;{}r\x1b[{rows};1H\x1b[m\x1b[2K\x1b[7m{text}\x1b[m\x1b8",
                rows - 1
            ),
        });
    }

    fn erase(&self) {
        if self.is_drawn.swap(false, Ordering::SeqCst) {
            write(self.place.eraser());
        }
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.erase();
    }
}

impl Position {
    fn eraser(self) -> &'static str {
        match self {
            Self::BottomRow => ERASE_BOTTOM_ROW,
            Self::AtCursor => ERASE_LINE,
        }
    }
}

/// Writes the text in one call, so that the terminal doesn't interleave it with other output.
/// Errors are ignored.
fn write(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Returns the terminal's rows and columns, which are 0 if unknown.
fn size() -> (u16, u16) {
    tcgetwinsize(io::stderr()).map_or((0, 0), |size| (size.ws_row, size.ws_col))
}

/// Returns whether we may draw. We may not from the background, nor while an editor, a pager or a
/// prompt has the terminal in raw mode.
fn is_ours_to_draw_on() -> bool {
    let is_behind = tcgetpgrp(io::stderr()).is_ok_and(|group| group != rustix::process::getpgrp());
    let modes = tcgetattr(io::stderr());
    !is_behind && modes.is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON))
}

fn describe(noun: &str, progress: &Progress, elapsed: Duration) -> String {
    let plural = |count| if count == 1 { "" } else { "s" };
    let walked = progress.whole + progress.incomplete + progress.lost;
    let (samples, seconds) = (walked + progress.waiting, elapsed.as_secs());
    let (minutes, seconds) = (seconds / 60, seconds % 60);
    let mut parts = vec![format!("{} {noun}{}", with_commas(samples), plural(samples))];
    if walked > 0 {
        parts.push(format!("{:.1}% whole", percentage(progress.whole, walked)));
    }
    parts.push(format!("{} lost", with_commas(progress.lost)));
    if progress.compiling > 0 {
        parts.push(format!("{} table{} compiling", progress.compiling, plural(progress.compiling)));
    }
    format!("ehbpf {minutes}:{seconds:02}  {}", parts.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_share_is_of_the_samples_that_have_been_walked() {
        let progress = Progress { whole: 1997, incomplete: 1, lost: 2, waiting: 500, compiling: 1 };
        assert_eq!(
            describe("sample", &progress, Duration::from_secs(65)),
            "ehbpf 1:05  2,500 samples, 99.8% whole, 2 lost, 1 table compiling"
        );
        let at_first = describe("hit", &Progress::default(), Duration::ZERO);
        assert_eq!(at_first, "ehbpf 0:00  0 hits, 0 lost");
    }
}

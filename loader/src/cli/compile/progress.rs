//! A progress bar, on a terminal only.

use std::io::{self, IsTerminal, Write};

use crate::host::messages::ERASE_LINE;

const WIDTH: usize = 30;

pub struct ProgressBar {
    total: usize,
    is_shown: bool,
}

impl ProgressBar {
    pub fn new(total: usize) -> Self {
        let progress = Self { total, is_shown: total > 1 && io::stderr().is_terminal() };
        progress.draw(0);
        progress
    }

    pub fn draw(&self, done: usize) {
        if self.is_shown {
            let bar = "#".repeat(WIDTH * done / self.total);
            // Write errors are ignored, since standard error may be closed.
            let _ =
                write!(io::stderr(), "{ERASE_LINE}[{bar:WIDTH$}] {done} of {} files", self.total);
        }
    }

    /// Erases the bar, so that other text can be written.
    pub fn erase(&self) {
        if self.is_shown {
            let _ = io::stderr().write_all(ERASE_LINE.as_bytes());
        }
    }
}

impl Drop for ProgressBar {
    fn drop(&mut self) {
        self.erase();
    }
}

//! Which of the target's files BPF can unwind through.
//!
//! A program may allocate a million blocks in the time that its table takes to compile, which is far
//! more stacks than can be sent to user space. So a thread that is held waits for that too.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use foldhash::HashSet;

use super::locked;
use crate::binary::FileId;

/// The record of a mapping may have been lost.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Tables {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    loading: Vec<FileId>,
    loaded: HashSet<FileId>,
    is_off: bool,
}

impl State {
    fn has(&self, files: &[FileId]) -> bool {
        self.is_off || files.iter().all(|file| self.loaded.contains(file))
    }
}

impl Tables {
    /// Notes that these files' tables will be loaded by the next call of [`Self::all_are_loaded`].
    pub fn expect(&self, files: impl IntoIterator<Item = FileId>) {
        locked(&self.state).loading.extend(files);
    }

    pub fn all_are_loaded(&self) {
        let State { loading, loaded, .. } = &mut *locked(&self.state);
        if !loading.is_empty() {
            loaded.extend(loading.drain(..));
            self.changed.notify_all();
        }
    }

    pub fn has(&self, files: &[FileId]) -> bool {
        locked(&self.state).has(files)
    }

    pub fn wait_for(&self, files: &[FileId]) {
        let waited =
            self.changed.wait_timeout_while(locked(&self.state), TIMEOUT, |it| !it.has(files));
        waited.unwrap_or_else(PoisonError::into_inner).0.loaded.extend(files);
    }

    /// Nobody waits from now on.
    pub fn turn_off(&self) {
        locked(&self.state).is_off = true;
        self.changed.notify_all();
    }
}

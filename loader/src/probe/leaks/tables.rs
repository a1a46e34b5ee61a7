//! Tracks which of the target's files have their unwind tables loaded.
//!
//! A program may allocate a million blocks while its table compiles, which is far more stacks than
//! can be sent to user space. So a held thread also waits for its tables.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use foldhash::HashSet;

use super::locked;
use crate::binary::FileId;

/// The longest wait for a table. It may never come, since the record of its mapping may have been
/// lost.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct LoadedTables {
    state: Mutex<LoadState>,
    changed: Condvar,
}

#[derive(Default)]
struct LoadState {
    loading: Vec<FileId>,
    loaded: HashSet<FileId>,
    is_off: bool,
}

impl LoadState {
    fn has(&self, files: &[FileId]) -> bool {
        self.is_off || files.iter().all(|file| self.loaded.contains(file))
    }
}

impl LoadedTables {
    /// Notes that these files' tables will be loaded by the next call of [`Self::all_are_loaded`].
    pub fn expect(&self, files: impl IntoIterator<Item = FileId>) {
        locked(&self.state).loading.extend(files);
    }

    pub fn all_are_loaded(&self) {
        let LoadState { loading, loaded, .. } = &mut *locked(&self.state);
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

    /// Ends all waits, and makes later ones return at once.
    pub fn turn_off(&self) {
        locked(&self.state).is_off = true;
        self.changed.notify_all();
    }
}

//! The user-space side of the `code` engine. A background thread loads the chunks that stacks pass
//! through. Until a chunk is loaded, the table walker unwinds its frames.

mod installed;
mod worker;

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use ehbpf_compiler::Artifact;
use ehbpf_compiler::chunk::PAGE_SHIFT;
use ehbpf_runtime::Config;
use foldhash::HashMap;

pub use worker::Linker;

use crate::binary::{BinaryId, TargetBinary};
use crate::host::Warnings;
use crate::maps::Maps;
use crate::process::StackFrame;
use installed::Installed;
use worker::Demand;

pub struct ChunkLoader {
    shared: Arc<LoaderShared>,
    /// The linker is kept here until the first request starts the thread, which takes it.
    linker: Option<Linker>,
}

struct LoaderShared {
    state: Mutex<LoaderState>,
    /// Signalled when there is a new request, or when the thread should exit.
    changed: Condvar,
    warnings: Warnings,
}

struct LoaderState {
    demands: HashMap<BinaryId, Demand>,
    installed: Installed,
    /// The binaries that have got a chunk since this was last taken.
    new: Vec<BinaryId>,
    costs: ChunkCosts,
    is_over: bool,
}

/// What the chunks have cost so far.
#[derive(Clone, Copy, Default)]
pub struct ChunkCosts {
    /// The most kernel memory that chunks have taken at once, by estimate.
    pub peak_bytes: u64,
    /// The most instructions that the verifier processed for any one chunk.
    pub verified_instructions: Option<u32>,
}

impl LoaderShared {
    fn lock(&self) -> MutexGuard<'_, LoaderState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ChunkLoader {
    /// Creates the loader. `allowance` is the most kernel memory that chunks may take.
    pub(crate) fn new(
        config: &Config,
        maps: &Maps,
        allowance: u64,
        warnings: &Warnings,
    ) -> Result<Self> {
        let state = LoaderState {
            demands: HashMap::default(),
            installed: Installed::new(config, maps, allowance)?,
            new: Vec::new(),
            costs: ChunkCosts::default(),
            is_over: false,
        };
        let shared = Arc::new(LoaderShared {
            state: Mutex::new(state),
            changed: Condvar::new(),
            warnings: warnings.clone(),
        });
        Ok(Self { shared, linker: Some(Linker::new(config, maps)?) })
    }

    /// Requests the chunks for a stack's frames. `source` returns a binary's offset in the
    /// directory, and its artifact.
    pub(crate) fn want<'a>(
        &mut self,
        frames: impl Iterator<Item = StackFrame<'a>>,
        mut source: impl FnMut(&TargetBinary) -> Option<(usize, Arc<Artifact>)>,
    ) {
        let mut state = self.shared.lock();
        let mut is_wanted = false;
        for frame in frames {
            let StackFrame::Native { binary, address } = frame else { continue };
            if !state.demands.contains_key(&binary.id) {
                let demand =
                    source(binary).map(|(entry, artifact)| Demand::new(binary, entry, artifact));
                state.demands.extend(demand.map(|demand| (binary.id, demand)));
            }
            if let Some(demand) = state.demands.get_mut(&binary.id) {
                is_wanted |= demand.add(address.0 >> PAGE_SHIFT);
            }
        }
        if is_wanted {
            self.shared.changed.notify_one();
        }
        if let Some(linker) = self.linker.take_if(|_| is_wanted) {
            let (shared, thread) =
                (self.shared.clone(), std::thread::Builder::new().name("ehbpf-chunks".to_owned()));
            if let Err(error) = thread.spawn(move || worker::run(&shared, &linker)) {
                self.shared
                    .warnings
                    .add(format!("can't start the thread that loads chunks: {error}"));
            }
        }
    }

    /// Drops a binary's chunks. This must come before its entry in the directory is reused.
    pub(crate) fn remove(&self, binary: BinaryId) {
        let mut state = self.shared.lock();
        state.demands.remove(&binary);
        state.installed.remove(binary);
    }

    /// Returns the binaries that have got a chunk since the last call.
    pub(crate) fn take_new(&self) -> Vec<BinaryId> {
        std::mem::take(&mut self.shared.lock().new)
    }

    pub(crate) fn costs(&self) -> ChunkCosts {
        self.shared.lock().costs
    }
}

impl Drop for ChunkLoader {
    /// Tells the thread to exit, but doesn't wait for it: its current load may take another second.
    fn drop(&mut self) {
        self.shared.lock().is_over = true;
        self.shared.changed.notify_one();
    }
}

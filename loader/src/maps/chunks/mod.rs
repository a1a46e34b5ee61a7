//! The `code` engine's side in user space: loads the chunks that stacks pass through, on a thread
//! of its own. Until a chunk is there, the table walker takes its frames.

mod installed;
mod worker;

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use ehbpf_compiler::chunk::PAGE_SHIFT;
use ehbpf_runtime::Config;
use foldhash::HashMap;

pub use worker::Linker;

use crate::binary::BinaryId;
use crate::host::Warnings;
use crate::maps::Maps;
use crate::process::StackFrame;
use installed::Installed;
use worker::Demand;

pub struct Chunks {
    shared: Arc<Shared>,
    /// Until the thread starts, at the first demand.
    linker: Option<Linker>,
}

struct Shared {
    state: Mutex<State>,
    /// Signalled when there is more demand, or none will come.
    changed: Condvar,
    warnings: Warnings,
}

struct State {
    demands: HashMap<BinaryId, Demand>,
    installed: Installed,
    costs: ChunkCosts,
    is_over: bool,
}

/// What the chunks have cost so far.
#[derive(Clone, Copy, Default)]
pub struct ChunkCosts {
    /// The most kernel memory that chunks have taken at once, by estimate.
    pub peak_bytes: u64,
    /// The verifier's count for the chunk that it worked hardest on.
    pub verified_instructions: Option<u32>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Chunks {
    /// `allowance` is the most kernel memory that chunks may take.
    pub(crate) fn new(
        config: &Config,
        maps: &Maps,
        allowance: u64,
        warnings: &Warnings,
    ) -> Result<Self> {
        let state = State {
            demands: HashMap::default(),
            installed: Installed::new(config, maps, allowance)?,
            costs: ChunkCosts::default(),
            is_over: false,
        };
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            changed: Condvar::new(),
            warnings: warnings.clone(),
        });
        Ok(Self { shared, linker: Some(Linker::new(config, maps)?) })
    }

    /// Asks for the chunks of a stack's frames. `entry` gives a binary's place in the directory.
    pub(crate) fn want<'a>(
        &mut self,
        frames: impl Iterator<Item = StackFrame<'a>>,
        mut entry: impl FnMut(BinaryId) -> Option<usize>,
    ) {
        let mut state = self.shared.lock();
        let mut is_wanted = false;
        for frame in frames {
            let StackFrame::Native { binary, address } = frame else { continue };
            if !state.demands.contains_key(&binary.id) {
                let demand = entry(binary.id).and_then(|entry| Demand::new(binary, entry));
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

    /// Drops a binary's chunks. This must come before its place in the directory is used again.
    pub(crate) fn remove(&self, binary: BinaryId) {
        let mut state = self.shared.lock();
        state.demands.remove(&binary);
        state.installed.remove(binary);
    }

    pub(crate) fn costs(&self) -> ChunkCosts {
        self.shared.lock().costs
    }
}

impl Drop for Chunks {
    /// The thread isn't waited for: it may be a second from the end of a load.
    fn drop(&mut self) {
        self.shared.lock().is_over = true;
        self.shared.changed.notify_one();
    }
}

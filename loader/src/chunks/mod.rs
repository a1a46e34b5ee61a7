//! The `code` engine's side in user space: loads the chunks that stacks pass through, on a thread
//! of its own. Until a chunk is there, the table walker takes its frames.

mod installed;
mod worker;

use std::collections::BTreeSet;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use ehbpf_compiler::chunk::PAGE_SHIFT;
use ehbpf_runtime::{CHUNK, Config};
use foldhash::HashMap;

pub use worker::Linker;

use crate::attach::maps::Maps;
use crate::binary::BinaryId;
use crate::process::{AddressSpace, Code};
use crate::sample::Stats;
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
}

struct State {
    demands: HashMap<BinaryId, Demand>,
    installed: Installed,
    report: Report,
    is_over: bool,
}

#[derive(Default)]
struct Report {
    /// The most kernel memory that chunks have taken at once, by estimate.
    peak_bytes: u64,
    /// The verifier's count for the chunk that it worked hardest on.
    verified_instructions: Option<u32>,
    warnings: BTreeSet<String>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Chunks {
    /// `allowance` is the most kernel memory that chunks may take.
    pub(crate) fn new(config: &Config, maps: &Maps, allowance: u64) -> Result<Self> {
        let state = State {
            demands: HashMap::default(),
            installed: Installed::new(config, maps, allowance)?,
            report: Report::default(),
            is_over: false,
        };
        let shared = Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new() });
        Ok(Self { shared, linker: Some(Linker::new(config, maps)?) })
    }

    /// Asks for the chunks of a stack's frames. `entry` gives a binary's place in the directory.
    pub(crate) fn want(
        &mut self,
        space: &AddressSpace,
        frames: &[u64],
        mut entry: impl FnMut(BinaryId) -> Option<usize>,
    ) {
        let mut state = self.shared.lock();
        let mut is_wanted = false;
        for &address in frames {
            let Some(Code::Binary { binary, bias }) =
                space.find(address).map(|mapping| &mapping.code)
            else {
                continue;
            };
            if !state.demands.contains_key(&binary.id) {
                let demand = entry(binary.id).and_then(|entry| Demand::new(binary, entry));
                state.demands.extend(demand.map(|demand| (binary.id, demand)));
            }
            if let Some(demand) = state.demands.get_mut(&binary.id) {
                is_wanted |= demand.add(address.wrapping_sub(*bias) >> PAGE_SHIFT);
            }
        }
        if is_wanted {
            self.shared.changed.notify_one();
        }
        if let Some(linker) = self.linker.take_if(|_| is_wanted) {
            let (shared, thread) =
                (self.shared.clone(), std::thread::Builder::new().name("ehbpf-chunks".to_owned()));
            if let Err(error) = thread.spawn(move || worker::run(&shared, &linker)) {
                state
                    .report
                    .warnings
                    .insert(format!("can't start the thread that loads chunks: {error}"));
            }
        }
    }

    /// Drops a binary's chunks. This must come before its place in the directory is used again.
    pub(crate) fn remove(&self, binary: BinaryId) {
        let mut state = self.shared.lock();
        state.demands.remove(&binary);
        state.installed.remove(binary);
    }

    pub(crate) fn report(&self, stats: &mut Stats) {
        let report = std::mem::take(&mut self.shared.lock().report);
        stats.map_bytes += report.peak_bytes;
        stats
            .verified_instructions
            .extend(report.verified_instructions.map(|count| (CHUNK.to_owned(), count)));
        stats.warnings.extend(report.warnings);
    }
}

impl Drop for Chunks {
    /// The thread isn't waited for: it may be a second from the end of a load.
    fn drop(&mut self) {
        self.shared.lock().is_over = true;
        self.shared.changed.notify_one();
    }
}

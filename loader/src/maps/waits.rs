//! User space's side of the map of threads that are off CPU.

use anyhow::Result;
use aya::maps::{HashMap, MapData};
use ehbpf_runtime::Map;
use ehbpf_runtime::layout::Blocked;
use zerocopy::transmute;

use super::Maps;
use super::directory::ONLY_IF_ABSENT;

/// The wait of each thread that is off CPU, keyed by the address of its `task_struct`.
pub struct Waits(HashMap<MapData, u64, [u8; size_of::<Blocked>()]>);

impl Waits {
    pub fn new(maps: &Maps) -> Result<Self> {
        maps.typed(Map::Blocked).map(Self)
    }

    pub fn get(&self, task: u64) -> Option<Blocked> {
        self.0.get(&task, 0).ok().map(|wait| transmute!(wait))
    }

    /// Adds a wait that began before the recording. Returns false if BPF has already recorded a
    /// later wait of that thread, or if the map is full.
    pub fn add(&mut self, task: u64, hash: u64) -> bool {
        let wait: [u8; size_of::<Blocked>()] = transmute!(Blocked { hash, since: 0 });
        self.0.insert(task, wait, ONLY_IF_ABSENT).is_ok()
    }

    pub fn remove(&mut self, task: u64) {
        // BPF may have removed it this instant.
        let _ = self.0.remove(&task);
    }

    pub fn all(&self) -> impl Iterator<Item = Result<Blocked>> {
        self.0.iter().map(|entry| Ok(transmute!(entry?.1)))
    }
}

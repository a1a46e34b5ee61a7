//! The options of a recording.

use std::sync::Arc;

use super::SampleSource;
use crate::binary::LoadPolicy;
use crate::binary::cache::ArtifactCache;
use crate::count::GroupBy;
use crate::host::Warnings;
use crate::names::NameOptions;
use crate::process::target::Target;

pub struct RecordOptions {
    pub source: SampleSource,
    pub unwinding: Unwinding,
    pub group_by: GroupBy,
    pub timeline: bool,
    /// Whether an output shows each sample's process and container.
    pub labels: bool,
    /// Whether the recording runs indefinitely at a low rate, as the agent's does.
    pub continuous: bool,
    pub naming: NameOptions,
    pub warnings: Warnings,
}

impl RecordOptions {
    pub fn load_policy(&self, target: &Target) -> LoadPolicy {
        let needs_few_tables =
            target.is_system_wide() || matches!(self.source, SampleSource::Threads);
        match (self.continuous, needs_few_tables) {
            (true, _) => LoadPolicy::Continuous,
            (false, true) => LoadPolicy::OnDemand,
            (false, false) => LoadPolicy::Eager,
        }
    }
}

pub struct Unwinding {
    pub engine: Engine,
    pub max_depth: u32,
    pub max_map_memory: u64,
    pub cross_check: bool,
    pub reads_runtimes: bool,
    pub cache: Arc<ArtifactCache>,
}

/// How BPF finds the rule for a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Auto,
    Table,
    Code,
}

//! The options of a recording.

use std::sync::Arc;

use super::Source;
use crate::binary::Pace;
use crate::binary::cache::Cache;
use crate::count::GroupBy;
use crate::host::Warnings;
use crate::names::NameOptions;
use crate::process::target::Target;

pub struct Options {
    pub source: Source,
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

impl Options {
    pub fn pace(&self, target: &Target) -> Pace {
        let needs_few_tables = target.is_system_wide() || matches!(self.source, Source::Threads);
        match (self.continuous, needs_few_tables) {
            (true, _) => Pace::Continuous,
            (false, true) => Pace::OnDemand,
            (false, false) => Pace::Eager,
        }
    }
}

pub struct Unwinding {
    pub engine: Engine,
    pub max_depth: u32,
    pub max_map_memory: u64,
    pub cross_check: bool,
    pub cache: Arc<Cache>,
}

/// How BPF finds the rule for a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Auto,
    Table,
    Code,
}

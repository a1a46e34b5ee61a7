//! How many samples a recording has had, by outcome.

use std::collections::BTreeMap;

use ehbpf_compiler::Incomplete;
use serde::Serialize;

/// The fields are those of `--stats`, which `docs/reference/statistics.md` describes.
#[derive(Clone, Default, Serialize)]
pub struct Totals {
    pub complete: u64,
    /// The number of incomplete samples for each reason, keyed by the reason's token.
    pub incomplete: BTreeMap<&'static str, u64>,
    pub lost: u64,
    pub in_kernel: u64,
    pub in_user_space_after_first_second: u64,
    pub frames: u64,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub cross_checked: BTreeMap<&'static str, u64>,
}

impl Totals {
    pub fn samples(&self) -> u64 {
        self.complete + self.incomplete.values().sum::<u64>() + self.lost
    }

    pub(super) fn add(&mut self, incomplete: Option<Incomplete>, frames: u32, samples: u64) {
        match incomplete {
            None => self.complete += samples,
            Some(reason) => *self.incomplete.entry(reason.token()).or_default() += samples,
        }
        self.frames += u64::from(frames) * samples;
    }

    pub(super) fn add_cross_check(&mut self, agreed: bool) {
        *self.cross_checked.entry(if agreed { "agreed" } else { "differed" }).or_default() += 1;
    }
}

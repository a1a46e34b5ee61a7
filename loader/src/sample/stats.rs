//! The figures of a recording, as `--stats` writes them.

use std::collections::BTreeMap;
use std::io::{self, Write};

use ehbpf_compiler::Incomplete;
use serde::Serialize;

use super::CpuTime;
use crate::attach::MapUse;
use crate::probe::Uncounted;
use crate::warnings::Warnings;

/// `docs/recording.md` says what each field means.
#[derive(Default, Serialize)]
pub struct Stats {
    pub complete: u64,
    pub incomplete: BTreeMap<&'static str, u64>,
    pub lost: u64,
    /// Only if a clock took the samples.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_time: Option<CpuTime>,
    pub in_kernel: u64,
    pub in_user_space_after_first_second: u64,
    pub frames: u64,
    pub frames_by_code: u64,
    pub bytes_from_kernel: u64,
    pub map_bytes: u64,
    pub map_use: MapUse,
    /// Only under `--leaks`.
    #[serde(flatten)]
    pub leak_gaps: Option<crate::probe::LeakGaps>,
    /// By program.
    pub verified_instructions: BTreeMap<String, u32>,
    /// By program; only while the kernel's run-time statistics are on.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub run_time: BTreeMap<String, RunTime>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub cross_checked: BTreeMap<&'static str, u64>,
    /// Only in a trace of probes.
    #[serde(flatten)]
    pub uncounted: Option<Uncounted>,
    #[serde(skip)]
    pub warnings: Warnings,
}

#[derive(Default, Serialize)]
pub struct RunTime {
    pub runs: u64,
    pub nanoseconds: u64,
}

impl Stats {
    pub fn samples(&self) -> u64 {
        self.complete + self.incomplete.values().sum::<u64>() + self.lost
    }

    pub fn add(&mut self, incomplete: Option<Incomplete>, frames: u32, samples: u64) {
        match incomplete {
            None => self.complete += samples,
            Some(reason) => *self.incomplete.entry(reason.token()).or_default() += samples,
        }
        self.frames += u64::from(frames) * samples;
    }

    /// Threads or blocks that BPF had no room to keep track of.
    pub fn note_untracked(&mut self, count: u64) {
        if count > 0 {
            self.warnings.add(format!(
                "{count} waits or allocations are left out: there were more at once than the maps hold"
            ));
        }
    }

    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        #[derive(Serialize)]
        struct WithTotal<'a> {
            samples: u64,
            #[serde(flatten)]
            rest: &'a Stats,
        }
        serde_json::to_writer_pretty(
            &mut *out,
            &WithTotal { samples: self.samples(), rest: self },
        )?;
        writeln!(out)
    }
}

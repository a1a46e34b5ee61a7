//! How the agent is doing, for Prometheus. `docs/reference/agent.md` lists the metrics.

mod page;
mod server;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use ehbpf_compiler::Incomplete;

pub use server::{Address, DEFAULT_ADDRESS, address, serve};

use super::labels::{Labels, plain};
use super::queue::{Fate, Queue, Tally};
use super::sink::Answer;
use crate::process::outcome::{NOT_OPENED, OPENED};
use crate::record::Figures;
use page::Page;

pub struct Metrics {
    pub(super) labels: Labels,
    pub(super) queues: Vec<Arc<Queue>>,
    /// The recording's figures at the end of the last interval.
    figures: Mutex<Arc<Figures>>,
    name_bytes: AtomicU64,
}

impl Metrics {
    pub(super) fn new(labels: Labels, queues: Vec<Arc<Queue>>) -> Self {
        Self { labels, queues, figures: Mutex::default(), name_bytes: AtomicU64::new(0) }
    }

    pub fn set_figures(&self, figures: Figures) {
        *self.figures.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(figures);
    }

    pub(super) fn set_name_bytes(&self, bytes: u64) {
        self.name_bytes.store(bytes, Ordering::Relaxed);
    }

    fn text(&self) -> String {
        let mut page = Page::default();
        let keys: Vec<_> = self.labels.iter().map(|(key, _)| plain(key)).collect();
        let labels = keys.iter().zip(self.labels.iter()).map(|(key, (_, text))| (&**key, &**text));
        page.family("build_info", "The version of ehbpf.")
            .value(&[("version", env!("CARGO_PKG_VERSION"))], 1);
        page.family("labels_info", "The labels that every sample is exported with.")
            .value(&labels.collect::<Vec<_>>(), 1);
        let figures = self.figures.lock().unwrap_or_else(PoisonError::into_inner).clone();
        samples(&mut page, &figures);
        maps(&mut page, &figures);
        page.family("name_bytes", "Memory kept for naming later profiles.")
            .value(&[], self.name_bytes.load(Ordering::Relaxed));
        let tallies: Vec<_> = self.queues.iter().map(|queue| (queue.sink, queue.tally())).collect();
        exports(&mut page, &tallies);
        page.text
    }
}

fn samples(page: &mut Page, figures: &Figures) {
    page.family("samples_total", "Samples, by whether the stack is whole.")
        .value(&[("outcome", "complete")], figures.totals.complete)
        .value(&[("outcome", "incomplete")], figures.totals.incomplete.values().sum::<u64>())
        .value(&[("outcome", "lost")], figures.totals.lost);
    page.family("incomplete_samples_total", "Samples whose stack is not whole, by the reason.");
    for reason in Incomplete::ALL.iter().map(|reason| reason.token()) {
        page.value(&[("reason", reason)], figures.totals.incomplete.get(reason).unwrap_or(&0));
    }
    page.family("samples_in_kernel_total", "Samples that BPF walked with no help.")
        .value(&[], figures.totals.in_kernel);
    let mappings = |outcome| figures.mappings.get(outcome).unwrap_or(&0);
    page.family("mappings_opened_total", "Executable mappings whose file was opened.")
        .value(&[], mappings(OPENED));
    page.family("mappings_not_opened_total", "Executable mappings whose file was not, by cause.");
    for cause in NOT_OPENED {
        page.value(&[("cause", cause)], mappings(cause));
    }
}

fn maps(page: &mut Page, figures: &Figures) {
    let (used, sizes) = (&figures.map_use, &figures.map_sizes);
    page.family("binaries", "Binaries that are held open.").value(&[], figures.binaries);
    page.family("processes", "Processes that BPF follows.").value(&[], used.processes);
    page.family("processes_capacity", "How many it can follow.").value(&[], sizes.processes);
    page.family("map_used_bytes", "What the BPF arrays of unwind tables and of mappings hold.")
        .value(&[("map", "tables")], used.table_bytes)
        .value(&[("map", "directory")], used.directory_bytes);
    page.family("map_capacity_bytes", "Their sizes. That of the tables grows on demand.")
        .value(&[("map", "tables")], sizes.table_bytes)
        .value(&[("map", "directory")], sizes.directory_bytes);
    page.family("map_memory_bytes", "Kernel memory of all BPF maps.").value(&[], figures.map_bytes);
}

fn exports(page: &mut Page, tallies: &[(&str, Tally)]) {
    page.family("export_attempts_total", "Requests or writes, by their result.");
    for (sink, tally) in tallies {
        for (result, count) in Answer::TOKENS.into_iter().zip(tally.answers) {
            page.value(&[("sink", sink), ("result", result)], count);
        }
    }
    let fates = || {
        tallies.iter().flat_map(|(sink, tally)| {
            let labels = |fate: Fate| [("sink", *sink), ("outcome", fate.token())];
            Fate::ALL.map(labels).into_iter().zip(tally.fates)
        })
    };
    page.family("export_profiles_total", "Profiles that were exported, or dropped and why.");
    for (labels, count) in fates() {
        page.value(&labels, count.profiles);
    }
    page.family("export_samples_total", "The samples in those profiles.");
    for (labels, count) in fates() {
        page.value(&labels, count.samples);
    }
    page.family("export_pending_profiles", "Profiles that are yet to be exported.");
    for (sink, tally) in tallies {
        page.value(&[("sink", sink)], tally.pending.profiles);
    }
    page.family("export_queue_bytes", "The size of those that wait in the queue.");
    for (sink, tally) in tallies {
        page.value(&[("sink", sink)], tally.waiting_bytes);
    }
}

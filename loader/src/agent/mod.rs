//! Exports the profile of each interval.
//!
//! ```text
//! sampling ─► naming and encoding ─┬► queue ─► OTLP
//!                                  ├► queue ─► Pyroscope
//!                                  └► queue ─► directory
//! ```
//!
//! Each stage is a thread that never waits for the next: what doesn't fit is dropped, and counted.

mod delivery;
pub mod directory;
pub mod http;
mod labels;
pub mod metrics;
mod otlp;
mod pyroscope;
mod queue;
mod sink;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};
use std::thread::Builder;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

pub use labels::{AgentLabels, label};
pub use otlp::Otlp;
pub use pyroscope::Pyroscope;
pub use sink::Sink;

use crate::host::Warnings;
use crate::host::messages::{say, warn};
use crate::host::sys::heap;
use crate::host::text::with_commas;
use crate::names::{PartlyNamed, ProfileSymbolizer};
use crate::output::pprof::PprofTables;
use crate::record::LiveStats;
use metrics::Metrics;
use queue::{ExportOutcome, Queue};

/// How far naming may fall behind, as when a debug file is being downloaded.
const MAX_UNNAMED: Duration = Duration::from_mins(2);
/// How often the heap is trimmed. The freed memory is soon faulted in again, page by page, so this
/// is not done often.
const TRIM_INTERVAL: Duration = Duration::from_mins(1);

pub struct Agent {
    pub metrics: Arc<Metrics>,
    unnamed: SyncSender<PartlyNamed>,
    log: Warnings,
}

impl Agent {
    pub fn start(
        sinks: Vec<Sink>,
        labels: AgentLabels,
        symbolizer: ProfileSymbolizer,
        interval: Duration,
        max_queue_bytes: u64,
    ) -> Result<Self> {
        let sinks: Vec<_> = sinks.into_iter().map(Arc::new).collect();
        let queues = sinks.iter().map(|sink| Arc::new(Queue::new(sink.name(), max_queue_bytes)));
        let metrics = Arc::new(Metrics::new(labels, queues.collect()));
        for (sink, queue) in sinks.iter().cloned().zip(metrics.queues.iter().cloned()) {
            Builder::new()
                .name("ehbpf-export".into())
                .spawn(move || delivery::run(&sink, &queue))?;
        }
        // One more slot is for the final profile, which may come at any moment.
        let room = MAX_UNNAMED.div_duration_f64(interval).ceil() as usize + 1;
        let (unnamed, profiles) = sync_channel(room);
        let shared = metrics.clone();
        let work = move || name_and_encode(&profiles, symbolizer, &sinks, &shared);
        Builder::new().name("ehbpf-names".into()).spawn(work)?;
        Ok(Self { metrics, unnamed, log: Warnings::log() })
    }

    /// Queues an interval's profile for naming, or drops it if the queue is full. It never waits.
    pub fn submit(&mut self, profile: PartlyNamed, figures: LiveStats) -> Result<()> {
        self.metrics.set_figures(figures);
        let samples = profile.unnamed.profile.total();
        if samples == 0 {
            return Ok(());
        }
        let queues = &self.metrics.queues;
        queues.iter().for_each(|queue| queue.expect(samples));
        match self.unnamed.try_send(profile) {
            Ok(()) => {}
            Err(TrySendError::Full(_)) => {
                queues.iter().for_each(|queue| queue.cancel(samples));
                self.log.add(
                    "profiles are dropped, since naming can't keep up; give \
                    --no-inlines, or unset DEBUGINFOD_URLS",
                );
            }
            Err(TrySendError::Disconnected(_)) => {
                bail!("naming stopped because of a bug in ehbpf; please report it")
            }
        }
        Ok(())
    }

    /// Exports what is left, for at most `timeout`, and prints how many profiles were exported and
    /// dropped.
    pub fn flush(self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        self.metrics.queues.iter().for_each(|queue| queue.close_by(deadline));
        for queue in &self.metrics.queues {
            queue.wait_until_empty(deadline);
            let stats = queue.stats();
            let shown = |outcome: ExportOutcome| {
                let count = stats.outcomes[outcome as usize];
                let (profiles, samples) = (with_commas(count.profiles), with_commas(count.samples));
                let ending = if count.profiles == 1 { "" } else { "s" };
                format!("{profiles} profile{ending} ({samples} samples)")
            };
            say(format_args!("{}: exported {}", queue.sink, shown(ExportOutcome::Exported)));
            for outcome in
                ExportOutcome::ALL.into_iter().filter(|&outcome| outcome != ExportOutcome::Exported)
            {
                if stats.outcomes[outcome as usize].profiles > 0 {
                    warn(format_args!(
                        "{}: dropped {}: {}",
                        queue.sink,
                        shown(outcome),
                        outcome.token()
                    ));
                }
            }
        }
    }
}

fn name_and_encode(
    profiles: &Receiver<PartlyNamed>,
    mut symbolizer: ProfileSymbolizer,
    sinks: &[Arc<Sink>],
    metrics: &Metrics,
) {
    let (log, mut trimmed) = (Warnings::log(), None::<Instant>);
    for unnamed in profiles {
        let profile = symbolizer.finish(unnamed);
        metrics.set_name_bytes(symbolizer.retained_bytes());
        let tables = PprofTables::new(&profile);
        for (sink, queue) in sinks.iter().zip(&metrics.queues) {
            if queue.push(sink.encode(&profile, &tables, &metrics.labels)) > 0 {
                let name = sink.name();
                log.add(format!(
                    "{name}: the queue is full, so its oldest profiles are dropped; \
                     raise --max-queue-size to outlast a longer outage"
                ));
            }
        }
        if trimmed.is_none_or(|then| then.elapsed() >= TRIM_INTERVAL) {
            drop((profile, tables));
            heap::trim();
            trimmed = Some(Instant::now());
        }
    }
}

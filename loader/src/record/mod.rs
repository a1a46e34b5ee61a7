//! A recording from start to end.

mod configure;
mod cpu_meter;
mod early_waits;
mod ending;
mod intervals;
mod observer;
mod options;
mod sampler;
mod source;
mod stacks;
mod status_line;
mod still_threads;
mod summary;

use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use ending::Watch;
pub use intervals::Interval;
pub use options::{Engine, Options, Unwinding};
pub use sampler::Figures;
pub use source::Source;
pub use summary::print_summary;

use crate::messages::say_if_slow;
use crate::output::ThreadStates;
use crate::profile::Profile;
use crate::sample::Stats;
use crate::sys::{make_urgent, set_nice, wait};
use crate::target::Target;
use sampler::{Sampler, start_up_message};
use status_line::StatusLine;

pub struct Recording {
    sampler: Sampler,
    watch: Watch,
    started: Instant,
    /// See [`Source::noun`].
    noun: &'static str,
}

pub struct Recorded {
    pub profile: Profile,
    pub stats: Stats,
    /// Empty unless the source is [`Source::Threads`].
    pub thread_states: ThreadStates,
    /// The watch gives the exit status.
    pub watch: Watch,
}

impl Recording {
    pub fn start(target: Target, options: &Options) -> Result<Self> {
        let descriptor_limit = raise_descriptor_limit();
        let mut sampler = Sampler::load(&target, options)?;
        if sampler.tracker.binaries.is_compiling() {
            say_if_slow(start_up_message(), || sampler.tracker.wait_for_tables());
        }
        let mut watch = Watch::new()?;
        let pids = sampler.tracker.watch(&target)?;
        let started = sampler.start(&pids, &mut watch)?;
        match target {
            Target::Command(command) => {
                let child = sampler.tracker.start_command(&command, descriptor_limit)?;
                watch.end_with_child(child, sampler.tracker.unwinder.members.clone())?;
            }
            Target::Processes(_, processes) => watch.end_with_processes(processes),
            _ => {}
        }
        Ok(Self { sampler, watch, started, noun: options.source.noun() })
    }

    /// Records until the target exits, `duration` is over or a signal comes.
    pub fn run(mut self, duration: Option<Duration>) -> Recorded {
        let urgency = Urgency::claim();
        let line = StatusLine::new(self.noun, &self.watch);
        self.follow_until(duration.unwrap_or(Duration::MAX), line);
        self.watch.time_is_up();
        let duration = self.stop();
        drop(urgency);
        let (mut profile, stats) = self.sampler.finish(&mut self.watch);
        profile.duration = duration;
        Recorded { profile, stats, thread_states: ThreadStates::default(), watch: self.watch }
    }

    /// `end` counts from the start. It returns sooner if the watch is over.
    fn follow_until(&mut self, end: Duration, mut line: Option<StatusLine>) {
        while !self.watch.is_over() && self.started.elapsed() < end {
            let left = end.saturating_sub(self.started.elapsed());
            let left = line.as_ref().map_or(left, |line| line.patience().min(left));
            wait(
                self.sampler.tracker.descriptors().chain(self.watch.descriptors()),
                self.sampler.tracker.patience().min(left),
            );
            self.sampler.catch_up();
            if let Some(line) = &mut line {
                line.update(self.started.elapsed(), || self.sampler.progress());
            }
        }
    }

    /// Gives how long it sampled for.
    fn stop(&mut self) -> Duration {
        let duration = self.started.elapsed();
        self.sampler.stop();
        // What a process has mapped is read while it lives.
        self.sampler.catch_up();
        self.watch.stop_command();
        duration
    }
}

/// Gives the limit as it was.
pub fn raise_descriptor_limit() -> Rlimit {
    // Each binary takes a descriptor, and each CPU a few.
    let descriptor_limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit { current: descriptor_limit.maximum, ..descriptor_limit },
    );
    descriptor_limit
}

/// On a busy machine, the ring would fill and mapped files vanish while we wait our turn.
struct Urgency;

impl Urgency {
    /// `None` if the user has chosen a nice value.
    fn claim() -> Option<Self> {
        // Lazily, since dropping one resets the nice value.
        make_urgent().then(|| Self)
    }
}

impl Drop for Urgency {
    fn drop(&mut self) {
        set_nice(0);
    }
}

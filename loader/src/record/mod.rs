//! A recording from start to end.

mod configure;
mod cpu_meter;
mod cpu_time;
mod early_waits;
mod ending;
mod finish;
mod intervals;
mod options;
mod session;
mod source;
mod stacks;
mod stats;
mod status_line;
mod still_threads;
mod summary;

use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use ending::Ending;
pub use intervals::Figures;
pub use options::{Engine, Options, Unwinding};
pub use source::Source;
pub use stats::Stats;
pub use summary::print_summary;

use crate::host::messages::say_if_slow;
use crate::host::sys::{make_urgent, set_nice};
use crate::output::ThreadStates;
use crate::process::target::Target;
use crate::profile::Profile;
use session::{Session, start_up_message};
use status_line::StatusLine;

pub struct Recording {
    session: Session,
    ending: Ending,
    started: Instant,
    /// See [`Source::noun`].
    noun: &'static str,
}

pub struct Recorded {
    pub profile: Profile,
    pub stats: Stats,
    /// Empty unless the source is [`Source::Threads`].
    pub thread_states: ThreadStates,
    /// This supplies the exit status.
    pub ending: Ending,
}

impl Recording {
    pub fn start(target: Target, options: &Options) -> Result<Self> {
        let descriptor_limit = raise_descriptor_limit();
        let mut session = Session::load(&target, options)?;
        if !session.tracker.compiler.is_idle() {
            say_if_slow(start_up_message(), || session.tracker.wait_for_tables());
        }
        let mut ending = Ending::new()?;
        let pids = session.tracker.watch(&target)?;
        let started = session.start(&pids, &mut ending)?;
        match target {
            Target::Command(command) => {
                let child = session.tracker.start_command(&command, descriptor_limit)?;
                ending.end_with_child(child, session.tracker.unwinder.members.clone())?;
            }
            Target::Processes(_, processes) => ending.end_with_processes(processes),
            _ => {}
        }
        Ok(Self { session, ending, started, noun: options.source.noun() })
    }

    /// Records until the target exits, `duration` is over or a signal comes.
    pub fn run(mut self, duration: Option<Duration>) -> Recorded {
        let urgency = Urgency::claim();
        let line = StatusLine::new(self.noun, &self.ending);
        self.follow_until(duration.unwrap_or(Duration::MAX), line);
        self.ending.time_is_up();
        let duration = self.stop();
        drop(urgency);
        let (mut profile, stats) = self.session.finish(&mut self.ending);
        profile.duration = duration;
        Recorded { profile, stats, thread_states: ThreadStates::default(), ending: self.ending }
    }

    /// Follows the target until `end`, which counts from the recording's start, or until the
    /// recording must stop.
    fn follow_until(&mut self, end: Duration, mut line: Option<StatusLine>) {
        while !self.ending.is_over() && self.started.elapsed() < end {
            let left = end.saturating_sub(self.started.elapsed());
            let left = line.as_ref().map_or(left, |line| line.timeout().min(left));
            self.session.tracker.sleep(self.ending.descriptors(), left);
            self.session.round();
            if let Some(line) = &mut line {
                line.update(self.started.elapsed(), || self.session.progress());
            }
        }
    }

    /// Stops sampling, and returns how long it lasted.
    fn stop(&mut self) -> Duration {
        let duration = self.started.elapsed();
        self.session.stop();
        self.ending.stop_command();
        duration
    }
}

/// Raises the soft limit on descriptors to the hard limit, and returns the old limit.
pub fn raise_descriptor_limit() -> Rlimit {
    // Each binary takes a descriptor, and each CPU a few.
    let descriptor_limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit { current: descriptor_limit.maximum, ..descriptor_limit },
    );
    descriptor_limit
}

/// Raises the thread's priority until it is dropped. Otherwise, on a busy machine, the ring would
/// fill and mapped files would vanish while we wait for a CPU.
struct Urgency;

impl Urgency {
    /// Raises the priority, or returns `None` if the user has chosen a nice value.
    fn claim() -> Option<Self> {
        // The value is made lazily, since dropping an unused one would reset the nice value.
        make_urgent().then(|| Self)
    }
}

impl Drop for Urgency {
    fn drop(&mut self) {
        set_nice(0);
    }
}

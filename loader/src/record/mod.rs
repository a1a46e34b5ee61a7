//! A recording from start to end.

mod command;
mod ending;
mod intervals;
pub mod libraries;
mod options;
mod source;
mod status_line;
mod summary;
mod target;
mod tracker;

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ehbpf_compiler::ir::ProgramType;
use ehbpf_runtime::{Config, Filter, Hook, Namespace, Sizes};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use command::{Command, StartError};
pub use ending::Watch;
pub use intervals::Interval;
pub use options::{Engine, Options, Unwinding};
pub use source::Source;
pub use summary::print_summary;
pub use target::Target;
pub use tracker::interval::Figures;

use crate::attach::{self, Unwinder, sizes};
use crate::kernel;
use crate::profile::{Namer, Profile, Unit};
use crate::sample::{Collector, GroupBy, Labels, Modules, Stats, read_kernel_symbols};
use crate::sys::set_nice;
use ending::wait;
use status_line::StatusLine;
use tracker::Tracker;

/// The nice value of the thread that reads the rings, which does little else.
const URGENT: i32 = -15;
/// The inode number of the first PID namespace.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

pub struct Recording {
    tracker: Tracker,
    watch: Watch,
    started: Instant,
}

impl Recording {
    pub fn start(target: Target, options: &Options) -> Result<Self> {
        let is_command = matches!(target, Target::Command(_));
        let namer = Namer::new(&options.naming)?;
        if options.naming.vmlinux.is_some() {
            namer.check_vmlinux(&crate::kernel::build_id())?;
        }
        let modules = Modules::new(namer, is_command.then(read_kernel_symbols).flatten());
        // Each binary takes a descriptor, and each thread one for every CPU.
        let descriptor_limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit { current: descriptor_limit.maximum, ..descriptor_limit },
        );

        let mut binaries = crate::binary::Binaries::new(
            !target.is_system_wide() && !options.continuous,
            options.unwinding.cache.clone(),
            &options.naming.debug_files.debug_dirs,
        )?;
        if let Target::Command(command) = &target {
            command.binaries().into_iter().for_each(|path| binaries.prepare(path));
        }
        let config = configure(&target, options)?;
        let labels = Labels {
            group_by: options.group_by,
            keeps_pids: options.labels,
            keeps_tids: config.by_thread,
            cgroups: Default::default(),
        };
        let hooks: Vec<_> = Hook::ALL
            .into_iter()
            .filter(|&hook| hook != Hook::Hotplug || target.is_system_wide())
            .collect();
        let unwinder = Unwinder::load(config, options.unwinding.max_map_memory, &hooks)?;
        if let Target::Cgroup(directory) = &target {
            unwinder.set_cgroup(
                &File::open(directory)
                    .with_context(|| format!("can't open {}", directory.display()))?,
            )?;
        }

        let Source::Cpu { frequency } = options.source;
        let period = Duration::from_secs(1) / frequency;
        let mut profile = Profile::new(Unit::SAMPLES);
        (profile.period, profile.title) = (Some(period), target.title());
        let collector =
            Collector::new(profile, modules, labels, options.unwinding.max_depth, options.timeline);
        let mut tracker = Tracker::new(unwinder, binaries, collector, period, &target, options)?;
        if is_command {
            tracker.wait_for_tables();
        }
        let mut watch = Watch::new()?;
        let started = match target {
            Target::Command(command) => {
                tracker.events.watch_next_command()?;
                let started = tracker.start_clock();
                watch.end_with_child(command.spawn(descriptor_limit)?)?;
                started
            }
            Target::Processes(pids, processes) => {
                let pids = tracker.events.watch_processes(&pids)?;
                watch.end_with_processes(processes);
                tracker.start_sampling(&pids)?
            }
            _ => {
                tracker.events.watch_cpus()?;
                tracker.start_sampling(&target.present_pids())?
            }
        };
        Ok(Self { tracker, watch, started })
    }

    /// Records until the target exits, `duration` is over or a signal comes. What is left of the
    /// watch gives the exit status.
    pub fn run(mut self, duration: Option<Duration>) -> (Profile, Stats, Watch) {
        let urgency = Urgency::claim();
        let line = StatusLine::new(self.watch.has_command());
        self.follow_until(duration.unwrap_or(Duration::MAX), line);
        self.watch.time_is_up();
        let duration = self.stop();
        drop(urgency);
        let (mut profile, stats) = self.tracker.finish();
        profile.duration = duration;
        (profile, stats, self.watch)
    }

    /// `end` counts from the start. It returns sooner if the watch is over.
    fn follow_until(&mut self, end: Duration, mut line: Option<StatusLine>) {
        while !self.watch.is_over() && self.started.elapsed() < end {
            let left = end.saturating_sub(self.started.elapsed());
            let left = line.as_ref().map_or(left, |line| line.patience().min(left));
            wait(
                self.tracker.descriptors().chain(self.watch.descriptors()),
                self.tracker.patience().min(left),
            );
            self.tracker.catch_up();
            if let Some(line) = &mut line {
                line.update(self.started.elapsed(), || self.tracker.progress());
            }
        }
    }

    /// Gives how long it sampled for.
    fn stop(&mut self) -> Duration {
        self.tracker.events.stop_sampling();
        let duration = self.started.elapsed();
        // What a process has mapped is read while it lives.
        self.tracker.catch_up();
        self.watch.stop_command();
        duration
    }
}

/// On a busy machine, the ring would fill and mapped files vanish while we wait our turn.
struct Urgency;

impl Urgency {
    /// `None` if the user has chosen a nice value.
    fn claim() -> Option<Self> {
        (rustix::process::getpriority_process(None) == Ok(0)).then(|| {
            set_nice(URGENT);
            Self
        })
    }
}

impl Drop for Urgency {
    fn drop(&mut self) {
        set_nice(0);
    }
}

fn configure(target: &Target, options: &Options) -> Result<Config> {
    let (kernel, cpus) = (kernel::layout()?, kernel::possible_cpus()?);
    // A kernel without PID namespaces has no such file.
    let own_namespace = File::open("/proc/self/ns/pid").ok();
    let nested = own_namespace
        .filter(|file| file.metadata().is_ok_and(|file| file.ino() != INITIAL_PID_NAMESPACE));
    let namespace = nested.map(|file| attach::introspect(&kernel, file.as_fd())).transpose()?;
    let filter = match target {
        Target::Executable(_, file) => {
            Filter::Executable(attach::introspect(&kernel, file.as_fd())?.inode)
        }
        Target::Cgroup(_) => Filter::Cgroup,
        _ => Filter::None,
    };
    Ok(Config {
        program_type: ProgramType::PerfEvent,
        namespace: namespace
            .map(|own| Namespace { level: own.namespace_level as u32, address: own.namespace }),
        kernel,
        filter,
        cpus,
        max_depth: options.unwinding.max_depth,
        sizes: Sizes {
            chunks: if options.unwinding.engine == Engine::Code { sizes::CHUNKS } else { 0 },
            ..sizes::usual(cpus, target.is_system_wide())
        },
        by_thread: options.timeline || options.group_by == GroupBy::Tid,
        by_cgroup: options.group_by == GroupBy::Cgroup || options.labels,
        timeline: options.timeline,
        cross_check: options.unwinding.cross_check,
    })
}

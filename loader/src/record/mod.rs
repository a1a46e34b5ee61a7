//! A recording from start to end.

mod command;
mod configure;
mod ending;
pub mod libraries;
mod options;
mod source;
mod summary;
mod target;
mod tracker;

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ehbpf_runtime::Hook;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use command::{Command, StartError};
pub use ending::Watch;
pub use options::{Engine, Options, Unwinding};
pub use source::Source;
pub use summary::print_summary;
pub use target::Target;

use crate::attach::Unwinder;
use crate::profile::{Namer, Profile};
use crate::sample::{Collector, Labels, Modules, Stats, read_kernel_symbols};
use crate::sys::set_nice;
use configure::configure;
use ending::wait;
use source::Plan;
use tracker::Tracker;

/// The nice value of the thread that reads the rings, which does little else.
const URGENT: i32 = -15;

pub struct Recording {
    tracker: Tracker,
    watch: Watch,
    started: Instant,
}

impl Recording {
    pub fn start(target: Target, options: &Options) -> Result<Self> {
        let is_command = matches!(target, Target::Command(_));
        let plan = Plan::new(&target, options)?;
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
            !target.is_system_wide(),
            options.unwinding.cache.clone(),
            &options.naming.debug_files.debug_dirs,
        )?;
        if let Target::Command(command) = &target {
            command.binaries().into_iter().for_each(|path| binaries.prepare(path));
        }
        for file in plan.points.iter().flat_map(|(point, _)| point.files()) {
            binaries.prepare_file(file.file.try_clone()?, file.path.clone(), file.root.clone());
        }
        let config = configure(&target, &plan, options)?;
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

        let mut profile = Profile::new(plan.unit.clone());
        profile.period = plan.period.filter(|_| plan.weight.is_none());
        profile.title = target.title();
        let collector =
            Collector::new(profile, modules, labels, unwinder.config(), &plan.probe_frames);
        let mut tracker =
            Tracker::new(unwinder, binaries, collector, &plan, &target, options.group_by)?;
        tracker.wait_for_tables();
        let mut watch = Watch::new()?;
        let started = match target {
            Target::Command(command) => {
                let started = tracker.start_clock();
                let child = tracker.events.watch_command(|| command.spawn(descriptor_limit))?;
                watch.end_with_child(child)?;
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
        // On a busy machine, the ring would fill and mapped files vanish while we wait our turn.
        let is_ordinary = rustix::process::getpriority_process(None) == Ok(0);
        if is_ordinary {
            set_nice(URGENT);
        }
        while !self.watch.is_over() {
            let left = duration
                .map_or(Duration::MAX, |duration| duration.saturating_sub(self.started.elapsed()));
            if left.is_zero() {
                self.watch.time_is_up();
                break;
            }
            wait(
                self.tracker.descriptors().chain(self.watch.descriptors()),
                self.tracker.patience().min(left),
            );
            self.tracker.catch_up();
        }
        self.tracker.stop_sampling();
        let duration = self.started.elapsed();
        // What a process has mapped is read while it lives.
        self.tracker.catch_up();
        self.watch.stop_command();
        if is_ordinary {
            set_nice(0);
        }
        let (mut profile, stats) = self.tracker.finish();
        profile.duration = duration;
        (profile, stats, self.watch)
    }
}

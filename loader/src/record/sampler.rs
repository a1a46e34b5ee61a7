//! A recording's side of the kernel: its triggers, and the stacks and counts that come of them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use ehbpf_runtime::Trigger;

use super::configure::configure;
use super::cpu_meter::CpuMeter;
use super::source::Plan;
use super::{Options, Watch};
use crate::attach::MapUse;
use crate::attach::clocks::Starting;
use crate::attach::events::Events;
use crate::binary::Binaries;
use crate::messages::say_if_slow;
use crate::profile::{Namer, Profile, Unit};
use crate::sample::{Collector, CpuTime, Labels, Modules, Progress, Shortfall, Stats, Unnamed};
use crate::sys::perf::Idle;
use crate::sys::{monotonic_ns, wait};
use crate::target::Target;
use crate::track::{Tracker, load_unwinder};

const WAITING_FOR_TABLES: &str = "waiting for unwind tables to compile; Ctrl-C stops waiting";
const NAMING: &str = "waiting for the frames' names to be read from symbols and debug files";

pub struct Sampler {
    pub tracker: Tracker<Collector>,
    /// The target's directory, if it is a cgroup.
    pub cgroup: Option<PathBuf>,
    cpu_meter: CpuMeter,
    /// The CPU time that the target used, once sampling has ended.
    used_ns: Option<u64>,
    /// When sampling ended, on the monotonic clock.
    stopped: u64,
}

/// How a recording stands. The counts are since its start.
#[derive(Default)]
pub struct Figures {
    pub complete: u64,
    /// By reason.
    pub incomplete: BTreeMap<&'static str, u64>,
    pub lost: u64,
    pub in_kernel: u64,
    /// Mappings of files, by what came of opening them.
    pub mappings: BTreeMap<&'static str, u64>,
    pub binaries: usize,
    pub map_use: MapUse,
    pub map_sizes: MapUse,
    pub map_bytes: u64,
}

impl Sampler {
    /// Loads the programs and starts on the tables. Nothing is watched yet.
    pub fn load(target: &Target, options: &Options) -> Result<Self> {
        let (plan, pace) = (Plan::new(target, options)?, options.pace(target));
        let namer = Namer::new(&options.naming)?;
        if options.naming.vmlinux.is_some() {
            namer.check_vmlinux(&crate::kernel::build_id())?;
        }
        let debug_dirs = &options.naming.debug_files.debug_dirs;
        let mut binaries = Binaries::new(pace, options.unwinding.cache.clone(), debug_dirs)?;
        if let Target::Command(command) = target {
            command.binaries().into_iter().for_each(|path| binaries.prepare(path));
        }
        for file in plan.points.iter().flat_map(|(point, _)| point.files()) {
            binaries.prepare_file(file.file.try_clone()?, file.path.clone(), file.root.clone());
        }
        let config = configure(target, &plan, options)?;
        let idle = if matches!(target, Target::Machine) { Idle::Sampled } else { Idle::Skipped };
        let start_clocks = |clock| {
            Starting::new(clock, idle, crate::kernel::online_cpus()?)
                .context("can't start a thread")
        };
        let clocks = config.clock.map(start_clocks).transpose()?;
        let labels = Labels {
            group_by: options.group_by,
            keeps_pids: options.labels,
            keeps_tids: config.by_thread,
            cgroups: Default::default(),
        };
        let unwinder = load_unwinder(target, config, options.unwinding.max_map_memory)?;

        let mut profile = Profile::new(plan.unit.clone());
        profile.period = plan.period.filter(|_| plan.unit == Unit::SAMPLES);
        profile.title = target.title();
        let (modules, config) = (Modules::new(namer), unwinder.config());
        let collector = Collector::new(profile, modules, labels, config, &plan.probe_frames);

        let mut events = Events::new(plan.arm(&unwinder)?, unwinder.members.clone(), pace)?;
        if let Some(clocks) = clocks {
            events.set_clocks(clocks, unwinder.entry(Trigger::PerfEvent).try_clone_to_owned()?)?;
        }
        Ok(Self {
            cpu_meter: CpuMeter::load(target, &unwinder)?,
            tracker: Tracker::new(collector, events, unwinder, binaries, pace)?,
            cgroup: if let Target::Cgroup(directory) = target {
                Some(directory.clone())
            } else {
                None
            },
            used_ns: None,
            stopped: 0,
        })
    }

    /// Reads the processes that were there before us, and starts the triggers. Samples' times
    /// count from the instant that it gives.
    pub fn start(&mut self, pids: &[u32], watch: &mut Watch) -> Result<Instant> {
        for &pid in pids {
            self.tracker.adopt(pid);
        }
        self.catch_up();
        if self.tracker.unwinder.config().finds_files() {
            // Hits may come too fast for snapshots.
            self.wait_for_tables(watch, |binaries| !binaries.is_compiling());
        }
        if self.tracker.unwinder.config().triggers.contains(&Trigger::Switch) && !pids.is_empty() {
            self.tracker.unwinder.directory.set_armed(true);
            self.note_early_waits(watch)?;
        }
        let Tracker { observer: collector, unwinder, .. } = &mut self.tracker;
        let started = Instant::now();
        collector.start = monotonic_ns();
        collector.profile.start = Some(SystemTime::now());
        unwinder.directory.set_started(collector.start);
        unwinder.directory.set_armed(true);
        // `stacks` takes samples only if it finds a thread running.
        unwinder.directory.set_sampling(collector.profile.unit != Unit::THREADS);
        self.cpu_meter.start()?;
        Ok(started)
    }

    /// Keeps up with the target until `is_done`, or until the user gives up. Says which it was.
    pub fn wait_for_tables(
        &mut self,
        watch: &mut Watch,
        is_done: impl Fn(&Binaries) -> bool,
    ) -> bool {
        let has_started = self.tracker.observer.start != 0;
        let message = if has_started { Some(WAITING_FOR_TABLES) } else { start_up_message() };
        is_done(&self.tracker.binaries)
            || say_if_slow(message, || {
                while !is_done(&self.tracker.binaries) && !watch.is_impatient() {
                    let descriptors = self.tracker.descriptors().chain([watch.signal_descriptor()]);
                    wait(descriptors, self.tracker.patience());
                    self.catch_up();
                }
                is_done(&self.tracker.binaries)
            })
    }

    pub fn stop(&mut self) {
        self.tracker.unwinder.directory.set_sampling(false);
        self.tracker.unwinder.directory.set_armed(false);
        self.stopped = monotonic_ns();
        self.used_ns = self.cpu_meter.stop(&self.tracker.unwinder);
        self.tracker.events.stop_clocks();
    }

    pub fn catch_up(&mut self) {
        let tracker = &mut self.tracker;
        let is_sweep_due = tracker.until_sweep().is_zero();
        tracker.read();
        tracker.load_tables();
        tracker.unwinder.directory.time_jit_stacks(tracker.observer.modules.timed_jits());
        tracker.publish_changes();
        if !tracker.binaries.is_compiling() {
            tracker.events.probes.tables_are_loaded();
        }
        if tracker.observer.known_stacks() > tracker.unwinder.count_capacity() {
            self.take_counts();
        }
        if is_sweep_due {
            self.tracker.observer.forget_last_stack();
            let evicted = self.tracker.sweep();
            let Collector { modules, profile, .. } = &mut self.tracker.observer;
            modules.sweep(profile, &evicted);
        }
    }

    fn take_counts(&mut self) {
        let counts = self.tracker.unwinder.take_counts();
        self.tracker.read();
        self.tracker.observer.add_counts(counts);
    }

    pub fn progress(&self) -> Progress {
        let Tracker { observer: collector, unwinder, binaries, .. } = &self.tracker;
        let mut progress = collector.progress(unwinder.peek_counts());
        progress.lost += unwinder.scratch.lost();
        progress.compiling = binaries.compiling() as u64;
        progress
    }

    pub fn figures(&self) -> Figures {
        let Tracker { observer: Collector { stats, .. }, unwinder, binaries, .. } = &self.tracker;
        let (map_sizes, map_bytes) = unwinder.map_sizes();
        Figures {
            complete: stats.complete,
            incomplete: stats.incomplete.clone(),
            lost: stats.lost + unwinder.scratch.lost(),
            in_kernel: stats.in_kernel,
            mappings: binaries.outcomes.clone(),
            binaries: binaries.count(),
            map_use: unwinder.map_use(),
            map_bytes,
            map_sizes,
        }
    }

    /// Takes the profile and the warnings so far. Each sample is in exactly one profile.
    pub fn cut(&mut self) -> Unnamed {
        let tracker = &mut self.tracker;
        // BPF chooses its half of the counts before it notes the time. So a stack that it sent by
        // now is counted in the half that is taken, and no later one is added before the cut.
        let (now, wall_time) = (monotonic_ns(), SystemTime::now());
        let counts = tracker.unwinder.take_counts();
        tracker.read_until(now);
        let later = tracker.observer.add_known_counts(counts);
        let mut unnamed = tracker.observer.cut();
        let start = std::mem::replace(&mut tracker.observer.start, now);
        unnamed.profile.duration = Duration::from_nanos(now - start);
        tracker.observer.profile.start = Some(wall_time);
        if !later.is_empty() {
            tracker.read();
            for (hash, samples) in later {
                tracker.observer.add_repeats(hash, samples, 0);
            }
        }
        self.gather_warnings();
        unnamed.warnings.extend(self.tracker.observer.stats.warnings.take());
        unnamed
    }

    fn gather_warnings(&mut self) {
        let warnings = self.tracker.take_warnings();
        self.tracker.observer.stats.warnings.extend(warnings);
    }

    /// Returns once no snapshot waits for a table. If the user gives up, the rest are `not-ready`.
    pub fn walk_last_snapshots(&mut self, watch: &mut Watch) {
        let Tracker { observer: collector, binaries, .. } = &mut self.tracker;
        if collector.is_waiting() {
            say_if_slow(Some(WAITING_FOR_TABLES), || {
                while collector.is_waiting() && !watch.is_impatient() {
                    wait([binaries.descriptor(), watch.signal_descriptor()], Duration::MAX);
                    binaries.take_compiled();
                    collector.retry(binaries);
                }
            });
            collector.stop_waiting(binaries);
        }
    }

    /// `None` unless a clock took the samples.
    fn cpu_time(&self) -> Option<CpuTime> {
        let Tracker { observer: collector, unwinder, events, .. } = &self.tracker;
        let clock = unwinder.config().clock.filter(|_| collector.profile.unit != Unit::THREADS)?;
        let lost = collector.stats.lost + unwinder.scratch.lost();
        let kept = unwinder.scratch.periods().saturating_sub(lost);
        let due = self.used_ns.map(|used| used as f64 / clock.period_ns as f64);
        Some(CpuTime {
            used_ns: self.used_ns,
            sampled_ns: kept * clock.period_ns,
            skipped: unwinder.scratch.skipped(),
            shortfall: due.and_then(|due| Shortfall::find(due, kept, lost, events.was_throttled)),
        })
    }

    /// Sampling must have stopped.
    pub fn finish(mut self, watch: &mut Watch) -> (Profile, Stats) {
        self.take_counts();
        self.tracker.events.probes.remove(&mut self.tracker.observer.stats);
        self.walk_last_snapshots(watch);
        self.gather_warnings();
        self.tracker.observer.stats.cpu_time = self.cpu_time();
        let bytes_from_kernel = self.tracker.bytes_from_kernel();
        let Tracker { observer: mut collector, unwinder, .. } = self.tracker;
        if unwinder.config().pays_later() {
            match unwinder.outstanding(collector.start..self.stopped) {
                Ok(owed) => collector.settle(owed, self.stopped),
                Err(error) => {
                    let warning = format!("can't read what was outstanding: {error:#}");
                    collector.stats.warnings.add(warning)
                }
            }
            collector.stats.note_untracked(unwinder.directory.untracked());
        }
        collector.add_unplaced(unwinder.unplaced());
        let Collector { mut profile, modules, mut stats, .. } = collector;
        stats.warnings.extend(say_if_slow(Some(NAMING), || modules.finish(&mut profile)));
        stats.lost += unwinder.scratch.lost();
        stats.frames_by_code = unwinder.scratch.frames_by_code();
        stats.bytes_from_kernel = bytes_from_kernel;
        stats.uncounted =
            unwinder.config().has_probes().then(|| unwinder.directory.probes().into());
        stats.map_use = unwinder.map_use();
        stats.map_bytes = unwinder.peak_map_bytes;
        if let Some(chunks) = &unwinder.chunks {
            chunks.report(&mut stats);
        }
        for (name, info) in unwinder.program_infos() {
            stats.verified_instructions.insert(name.to_owned(), info.verified_instructions);
            if info.runs > 0 {
                // The hook on mappings may be loaded more than once.
                let total = stats.run_time.entry(name.to_owned()).or_default();
                total.runs += info.runs;
                total.nanoseconds += info.run_time.as_nanos() as u64;
            }
        }
        (profile, stats)
    }
}

/// What explains a slow start. Only a terminal gets it, since a script may take our first line to
/// mean that the recording has begun.
pub fn start_up_message() -> Option<&'static str> {
    let message = "waiting for unwind tables to compile before the recording can begin";
    rustix::termios::isatty(std::io::stderr()).then_some(message)
}

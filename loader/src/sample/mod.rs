//! From what BPF sends and counts to a profile.

mod cpu_time;
mod credit;
mod interval;
mod labels;
mod last_stack;
mod modules;
mod progress;
pub mod ring;
mod snapshot;
mod stats;
mod threads;
mod tracers;

use std::sync::Arc;

use ehbpf_compiler::{Incomplete, Walker};
use ehbpf_runtime::layout::{Sample, Sum};
use ehbpf_runtime::{Config, Trigger};
use foldhash::{HashMap, HashSet};

pub use cpu_time::{CpuTime, Shortfall};
pub use labels::{GroupBy, Labels};
pub use modules::Modules;
pub use modules::interval::{IntervalNamer, Unnamed};
pub use progress::Progress;
pub use snapshot::{Returns, Snapshot, Walk};
pub use stats::Stats;

use crate::binary::{Binaries, Binary};
use crate::process::{AddressSpace, Code, Process};
use crate::profile::{LocationId, Module, ModuleKind, Profile, SampleId, StackId};
use crate::sys::clock::SECOND_NS;
use labels::Owner;
use last_stack::LastStack;
use tracers::Tracers;

/// The most memory for snapshots that wait for a table.
const MAX_WAITING_BYTES: usize = 256 << 20;

pub struct Collector {
    pub profile: Profile,
    pub modules: Modules,
    pub stats: Stats,
    /// When sampling began, on the monotonic clock.
    pub start: u64,
    /// Set while each thread is to count once: those that have no stack yet. No other is sampled.
    pub wanted_threads: Option<HashSet<u32>>,
    pub walker: Walker,
    labels: Labels,
    keeps_times: bool,
    is_weighted: bool,
    /// Whether a stack may be credited with a weight at any later time.
    pays_later: bool,
    /// Credits whose snapshot has yet to be walked: hash, sum and time.
    early_credits: Vec<(u64, Sum, u64)>,
    /// The one frame of a thread that has yet to run.
    unborn_frame: Option<LocationId>,
    /// By probe, if there are several.
    probe_frames: Vec<LocationId>,
    /// Only where stacks are taken at tracepoints.
    tracers: Option<Tracers>,
    /// By hash: the stacks sent since the kernel's counts were last taken, and in the span before.
    /// One that was sent at about that moment may be counted in either.
    known: [HashMap<u64, Counted>; 2],
    last_stack: LastStack,
    waiting: Vec<Waiting>,
    waiting_bytes: usize,
}

#[derive(Clone, Copy)]
struct Counted {
    sample: SampleId,
    user_frames: u32,
    incomplete: Option<Incomplete>,
}

struct Waiting {
    snapshot: Box<Snapshot>,
    space: AddressSpace,
    owner: Owner,
}

impl Collector {
    pub fn new(
        mut profile: Profile,
        modules: Modules,
        labels: Labels,
        config: &Config,
        probes: &[String],
    ) -> Self {
        let is_tracepoint =
            |trigger: &Trigger| matches!(trigger, Trigger::Tracepoint | Trigger::Switch);
        let mut probe_frames = Vec::new();
        if !probes.is_empty() {
            let module = profile.add_module(Module::new(ModuleKind::Foreign, "[probes]", &[]));
            for (address, probe) in (0..).zip(probes) {
                probe_frames.push(profile.location(module, address));
                profile.set_name(probe_frames[address as usize], probe);
            }
        }
        Self {
            profile,
            modules,
            stats: Stats::default(),
            labels,
            start: 0,
            keeps_times: config.timeline,
            is_weighted: config.is_weighted(),
            pays_later: config.pays_later(),
            early_credits: Vec::new(),
            unborn_frame: None,
            wanted_threads: None,
            probe_frames,
            tracers: config.triggers.iter().any(is_tracepoint).then(Tracers::new).flatten(),
            known: Default::default(),
            last_stack: LastStack::default(),
            walker: Walker::new(config.max_depth as usize),
            waiting: Vec::new(),
            waiting_bytes: 0,
        }
    }

    /// A stack that BPF has walked. `space` is `None` if its mappings are no longer known.
    pub fn add_stack(
        &mut self,
        sample: &Sample,
        user: &[u64],
        kernel: &[u64],
        space: Option<&AddressSpace>,
        process: Option<&Process>,
    ) {
        let (user, incomplete) = match space {
            None if !user.is_empty() => (&[][..], Some(Incomplete::UnknownMapping)),
            _ => (user, Incomplete::from_number(sample.status)),
        };
        let stack =
            self.stack(sample, user, kernel, space.unwrap_or(&AddressSpace::default()), incomplete);
        self.remember(sample, process, stack, user.len(), incomplete);
        self.add_repeats(sample.hash, sum_of(sample), sample.time);
    }

    /// From now on, the sample's hash stands for this stack.
    fn remember(
        &mut self,
        sample: &Sample,
        process: Option<&Process>,
        stack: StackId,
        user_frames: usize,
        incomplete: Option<Incomplete>,
    ) -> Counted {
        let owner = self.labels.owner(&mut self.profile, sample, process);
        let counted = Counted {
            sample: self.profile.sample(owner.of(stack)),
            user_frames: user_frames as u32,
            incomplete,
        };
        self.known[0].insert(sample.hash, counted);
        counted
    }

    /// More samples of a stack that has been sent.
    pub fn add_repeats(&mut self, hash: u64, sum: Sum, time: u64) {
        match self.counted(hash) {
            Some(counted) => {
                self.count(counted, sum, time);
                self.stats.in_kernel += sum.samples;
            }
            None => self.stats.lost += sum.samples,
        }
    }

    fn counted(&self, hash: u64) -> Option<Counted> {
        self.known.iter().find_map(|known| known.get(&hash)).copied()
    }

    /// All that BPF had counted, once every stack that it sent before has been added.
    pub fn add_counts(&mut self, counts: Vec<(u64, Sum)>) {
        for (hash, sum) in counts {
            self.add_repeats(hash, sum, 0);
        }
        let [recent, older] = &mut self.known;
        if !self.pays_later {
            older.clear();
        }
        older.extend(recent.drain());
    }

    /// How many stacks BPF has sent since its counts were last taken.
    pub fn known_stacks(&self) -> usize {
        self.known[0].len()
    }

    pub fn add_snapshot(
        &mut self,
        snapshot: Box<Snapshot>,
        space: Option<&AddressSpace>,
        process: Option<&Process>,
        binaries: &mut Binaries,
    ) {
        if snapshot.sample.status != Incomplete::NotReady as u8 {
            return self.cross_check(&snapshot, space);
        }
        if snapshot.sample.time > self.start + SECOND_NS as u64 {
            self.stats.in_user_space_after_first_second += u64::from(snapshot.sample.samples);
        }
        let owner = self.labels.owner(&mut self.profile, &snapshot.sample, process);
        self.finish_or_wait(
            Waiting { snapshot, space: space.cloned().unwrap_or_default(), owner },
            binaries,
        );
    }

    /// Walks the waiting snapshots again, now that more tables are there.
    pub fn retry(&mut self, binaries: &mut Binaries) {
        self.waiting_bytes = 0;
        for waiting in std::mem::take(&mut self.waiting) {
            self.finish_or_wait(waiting, binaries);
        }
    }

    /// Counts the waiting snapshots as far as they can be walked now.
    pub fn stop_waiting(&mut self, binaries: &mut Binaries) {
        self.waiting_bytes = MAX_WAITING_BYTES;
        for waiting in std::mem::take(&mut self.waiting) {
            self.finish_or_wait(waiting, binaries);
        }
    }

    /// Drops the cached stack, so that its binaries can be evicted.
    pub fn forget_last_stack(&mut self) {
        self.last_stack = LastStack::default();
    }

    pub fn wants_command_lines(&self) -> bool {
        self.labels.group_by == GroupBy::Cmdline
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    fn finish_or_wait(&mut self, waiting: Waiting, binaries: &mut Binaries) {
        let Waiting { snapshot, space, owner } = &waiting;
        let walk = snapshot.walk(&mut self.walker, space);
        // An unusable one too, so that BPF is told and sends no more snapshots for it.
        let last_binary = walk.frames.last().and_then(|&address| binary_at(space, address));
        walk.uncompiled.iter().chain(last_binary).for_each(|binary| binaries.compile(binary));
        if walk.uncompiled.is_some() && self.waiting_bytes < MAX_WAITING_BYTES {
            self.waiting_bytes += snapshot.bytes();
            return self.waiting.push(waiting);
        }
        let stack =
            self.stack(&snapshot.sample, &walk.frames, &snapshot.kernel, space, walk.incomplete);
        let sample = self.profile.sample(owner.of(stack));
        let counted =
            Counted { sample, user_frames: walk.frames.len() as u32, incomplete: walk.incomplete };
        if self.pays_later {
            self.known[1].insert(snapshot.sample.hash, counted);
        }
        self.count(counted, sum_of(&snapshot.sample), snapshot.sample.time);
    }

    /// Holds our own walk of a snapshot against BPF's walk of the same sample.
    fn cross_check(&mut self, snapshot: &Snapshot, space: Option<&AddressSpace>) {
        let (Some(space), Some(by_bpf)) = (space, self.counted(snapshot.sample.hash)) else {
            return;
        };
        let walk = snapshot.walk(&mut self.walker, space);
        if walk.incomplete != Some(Incomplete::SnapshotCut) {
            let stack = self.stack(
                &snapshot.sample,
                &walk.frames,
                &snapshot.kernel,
                space,
                walk.incomplete,
            );
            let outcome =
                if self.profile[by_bpf.sample].stack == stack { "agreed" } else { "differed" };
            *self.stats.cross_checked.entry(outcome).or_default() += 1;
        }
    }

    fn stack(
        &mut self,
        sample: &Sample,
        user: &[u64],
        kernel: &[u64],
        space: &AddressSpace,
        incomplete: Option<Incomplete>,
    ) -> StackId {
        let (profile, modules) = (&mut self.profile, &mut self.modules);
        let mut locations = Vec::with_capacity(kernel.len() + user.len());
        locations.extend(self.probe_frames.get(usize::from(sample.probe)));
        let tracers = self.tracers.as_mut().map_or(0, |tracers| tracers.count(kernel));
        // All of the kernel's but the first are return addresses.
        let kernel = kernel
            .iter()
            .enumerate()
            .skip(tracers)
            .map(|(index, address)| address.wrapping_sub(u64::from(index > 0)));
        locations.extend(kernel.map(|address| modules.kernel_location(profile, address)));
        self.last_stack.locate(space, user, &mut locations, |address| {
            modules.user_location(profile, space, sample.pid, sample.time, address)
        });
        if let Some(binary) = user
            .last()
            .filter(|_| incomplete.is_some())
            .and_then(|&address| binary_at(space, address))
        {
            self.stats.warnings.extend(binary.fault());
        }
        profile.stack(&locations, incomplete.map(Incomplete::token))
    }

    fn count(&mut self, counted: Counted, sum: Sum, time: u64) {
        let value = if self.is_weighted { sum.weight } else { sum.samples };
        if self.keeps_times && value > 0 {
            let since_start = time.saturating_sub(self.start);
            self.profile.add_at(counted.sample, value, since_start);
        } else {
            self.profile.add(counted.sample, value);
        }
        if sum.samples > 0 {
            self.stats.add(counted.incomplete, counted.user_frames, sum.samples);
        }
    }
}

/// What one record from BPF adds to its stack.
pub fn sum_of(sample: &Sample) -> Sum {
    Sum { samples: sample.samples.into(), weight: sample.weight }
}

fn binary_at(space: &AddressSpace, address: u64) -> Option<&Arc<Binary>> {
    match &space.find(address)?.code {
        Code::Binary { binary, .. } => Some(binary),
        Code::Jit => None,
    }
}

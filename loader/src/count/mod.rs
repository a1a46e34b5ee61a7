//! Adds a tracker's events up into a profile whose locations have no names yet.

mod credit;
mod labels;
mod last_stack;
mod modules;
mod progress;
mod runtimes;
mod totals;
mod unnamed;

use std::time::{Duration, SystemTime};

use ehbpf_compiler::Incomplete;
use ehbpf_runtime::Config;
use ehbpf_runtime::layout::{SampleHeader, Sum};
use foldhash::HashMap;

pub use labels::{GroupBy, SampleLabels};
pub use progress::Progress;
pub use totals::Totals;
pub use unnamed::{NameSource, Retired, Unnamed};

use crate::host::sys::clock::{SECOND_NS, monotonic_ns};
use crate::process::StackFrame;
use crate::profile::{LocationId, Module, ModuleKind, Profile, SampleId, StackId};
use crate::track::{Event, StackOrigin, WalkedStack};
use last_stack::LastStack;
use modules::Modules;

const NEW_THREAD_FRAME: &str = "[waiting to start]";

pub struct SampleCounter {
    pub totals: Totals,
    profile: Profile,
    modules: Modules,
    labels: SampleLabels,
    /// When sampling began, on the monotonic clock.
    recording_start: u64,
    /// When the present profile began, on the monotonic clock.
    profile_start: u64,
    keeps_times: bool,
    is_weighted: bool,
    /// Whether a stack may be credited with a weight at any later time.
    has_late_credits: bool,
    /// The hash, sum and time of each credit whose snapshot has yet to be walked.
    early_credits: Vec<(u64, Sum, u64)>,
    /// The counts from the last cut whose stacks had not yet arrived.
    early_counts: Vec<(u64, Sum)>,
    /// The one frame of a thread that has yet to run.
    new_thread_frame: Option<LocationId>,
    /// The innermost frame of each probe's stacks, if there are several probes.
    probe_frames: Vec<LocationId>,
    /// The stacks by hash: first those since BPF's counts were last taken, then the older ones. BPF
    /// may count a stack that it sent at about that moment in either span.
    known: [HashMap<u64, KnownStack>; 2],
    last_stack: LastStack,
}

/// What a stack's hash stands for.
#[derive(Clone, Copy)]
struct KnownStack {
    sample: SampleId,
    user_frames: u32,
    incomplete: Option<Incomplete>,
}

impl SampleCounter {
    /// Returns a counter that adds to the empty `profile`. `probes` names the probes, if there are
    /// several.
    pub fn new(
        mut profile: Profile,
        labels: SampleLabels,
        config: &Config,
        probes: &[String],
    ) -> Self {
        Self {
            totals: Totals::default(),
            probe_frames: add_pseudo_frames(&mut profile, "[probes]", probes),
            profile,
            modules: Modules::default(),
            labels,
            recording_start: 0,
            profile_start: 0,
            keeps_times: config.timeline,
            is_weighted: config.is_weighted(),
            has_late_credits: config.has_deferred_weight(),
            early_credits: Vec::new(),
            early_counts: Vec::new(),
            new_thread_frame: None,
            known: Default::default(),
            last_stack: LastStack::default(),
        }
    }

    /// Notes that sampling begins now, which is `time` on the monotonic clock.
    pub fn start(&mut self, time: u64) {
        (self.recording_start, self.profile_start) = (time, time);
        self.profile.start = Some(SystemTime::now());
    }

    /// Adds the events of one round. Returns the modules whose names should be read soon.
    pub fn add(&mut self, events: Vec<Event>) -> Vec<Retired> {
        let mut retired = Vec::new();
        for event in events {
            match event {
                Event::Stack(stack) => self.add_stack(&stack),
                Event::Repeat(sample) => {
                    self.add_repeats(sample.hash, sum_of(&sample), sample.time)
                }
                Event::Credit { hash, sum, time } => self.credit(hash, sum, time),
                Event::Counts(counts) => self.add_counts(counts),
                Event::Mapped { pid, tid, region, is_jit: true } => {
                    self.modules.jit_files(pid).note_mapping(tid, &region)
                }
                Event::JitFunction { pid, address, start } => {
                    self.modules.add_jit_function(pid, address, start)
                }
                Event::Started { pid } | Event::Exited { pid } => {
                    retired.extend(self.modules.end_program(&self.profile, pid))
                }
                Event::Evicted(binaries) => {
                    retired.extend(self.modules.sweep(&self.profile, &binaries))
                }
                Event::Mapped { is_jit: false, .. } | Event::Gap => {}
            }
        }
        for (hash, sum) in std::mem::take(&mut self.early_counts) {
            self.add_repeats(hash, sum, 0);
        }
        retired
    }

    /// Ends the present profile at `time`, and starts the next. The events up to then must have
    /// been added, and `counts` must be all that BPF has counted of their stacks.
    pub fn cut(&mut self, time: u64, counts: Vec<(u64, Sum)>) -> Unnamed {
        let (known, early) = counts.into_iter().partition(|&(hash, _)| self.find(hash).is_some());
        self.add_counts(known);
        self.early_counts = early;
        (self.known, self.last_stack) = Default::default();

        let mut next = Profile::new(self.profile.unit.clone());
        (next.period, next.title) = (self.profile.period, self.profile.title.clone());
        let since_cut = monotonic_ns() - time;
        next.start = Some(SystemTime::now() - Duration::from_nanos(since_cut));
        let mut profile = std::mem::replace(&mut self.profile, next);
        profile.duration =
            Duration::from_nanos(time - std::mem::replace(&mut self.profile_start, time));
        Unnamed { profile, sources: self.modules.take_sources() }
    }

    /// Returns the last profile, and the totals of all.
    pub fn finish(mut self) -> (Unnamed, Totals) {
        (Unnamed { profile: self.profile, sources: self.modules.take_sources() }, self.totals)
    }

    fn add_stack(&mut self, stack: &WalkedStack) {
        let WalkedStack { origin, sample, incomplete, .. } = *stack;
        let id = self.intern(stack);
        if origin == StackOrigin::CrossCheck {
            if let Some(by_bpf) = self.find(sample.hash) {
                self.totals.add_cross_check(self.profile[by_bpf.sample].stack == id);
            }
            return;
        }
        let labelled = self.labels.sample(&mut self.profile, id, &sample, &stack.process);
        let user_frames = (stack.user.len() + stack.interpreted.len()) as u32;
        let known = KnownStack { sample: labelled, user_frames, incomplete };
        let (sum, [recent, older]) = (sum_of(&sample), &mut self.known);
        if origin != StackOrigin::Snapshot {
            recent.insert(sample.hash, known);
        } else if self.has_late_credits {
            older.insert(sample.hash, known);
        }
        match origin {
            StackOrigin::Bpf | StackOrigin::NewThread => self.totals.in_kernel += sum.samples,
            StackOrigin::Snapshot if sample.time > self.recording_start + SECOND_NS as u64 => {
                self.totals.in_user_space_after_first_second += sum.samples
            }
            _ => {}
        }
        self.count(known, sum, sample.time);
    }

    /// Adds more samples of a stack that BPF has sent.
    fn add_repeats(&mut self, hash: u64, sum: Sum, time: u64) {
        match self.find(hash) {
            Some(known) => {
                self.count(known, sum, time);
                self.totals.in_kernel += sum.samples;
            }
            None => self.totals.lost += sum.samples,
        }
    }

    fn add_counts(&mut self, counts: Vec<(u64, Sum)>) {
        for (hash, sum) in counts {
            self.add_repeats(hash, sum, 0);
        }
        let [recent, older] = &mut self.known;
        if !self.has_late_credits {
            older.clear();
        }
        older.extend(recent.drain());
    }

    fn find(&self, hash: u64) -> Option<KnownStack> {
        self.known.iter().find_map(|known| known.get(&hash)).copied()
    }

    /// Adds a stack's frames to the profile.
    fn intern(&mut self, stack: &WalkedStack) -> StackId {
        let (profile, SampleHeader { pid, time, probe, .. }) = (&mut self.profile, stack.sample);
        if stack.origin == StackOrigin::NewThread {
            let add = || add_pseudo_frames(profile, "[scheduler]", &[NEW_THREAD_FRAME])[0];
            let frame = *self.new_thread_frame.get_or_insert_with(add);
            return profile.stack(&[frame], None);
        }
        let mut locate = |frame| self.modules.locate(profile, frame, pid, time);
        let mut locations = Vec::with_capacity(1 + stack.kernel.len() + stack.user.len());
        locations.extend(self.probe_frames.get(usize::from(probe)));
        locations.extend(stack.kernel_frames().map(&mut locate));
        let first_user = locations.len();
        self.last_stack.locate(&stack.space, &stack.user, &mut locations, &mut locate);
        if !stack.interpreted.is_empty() {
            let (natives, mut next) = (locations.split_off(first_user), 0);
            for (runner, frame) in &stack.interpreted {
                let runner = natives.len().min(*runner);
                locations.extend(&natives[std::mem::replace(&mut next, runner)..runner]);
                locations.push(locate(StackFrame::Interpreted(frame)));
            }
            locations.extend(&natives[next..]);
        }
        profile.stack(&locations, stack.incomplete.map(Incomplete::token))
    }

    fn count(&mut self, known: KnownStack, sum: Sum, time: u64) {
        let value = if self.is_weighted { sum.weight } else { sum.samples };
        if self.keeps_times && value > 0 {
            self.profile.add_at(known.sample, value, time.saturating_sub(self.profile_start));
        } else {
            self.profile.add(known.sample, value);
        }
        if sum.samples > 0 {
            self.totals.add(known.incomplete, known.user_frames, sum.samples);
        }
    }
}

/// Returns what one record from BPF adds to its stack.
fn sum_of(sample: &SampleHeader) -> Sum {
    Sum { samples: sample.samples.into(), weight: sample.weight }
}

/// Adds frames that stand for no code, in a module of their own, and returns their locations.
fn add_pseudo_frames(
    profile: &mut Profile,
    module: &str,
    names: &[impl AsRef<str>],
) -> Vec<LocationId> {
    if names.is_empty() {
        return Vec::new();
    }
    let module = profile.add_module(Module::new(ModuleKind::Foreign, module, &[]));
    let add = |(address, name): (u64, &_)| {
        let location = profile.location(module, address);
        profile.set_name(location, AsRef::as_ref(name));
        location
    };
    (0..).zip(names).map(add).collect()
}

//! Stacks that no trigger took: those of threads that stood still, and of threads yet to run.

use ehbpf_runtime::layout::Sample;

use super::ring::Sampled;
use super::{Collector, Walk, sum_of};
use crate::process::{AddressSpace, Process};
use crate::profile::{Module, ModuleKind};

const UNBORN_FRAME: &str = "[waiting to start]";

impl Collector {
    /// Adds a stack that user space has walked. `kernel` is as BPF would give it.
    pub fn add_thread(
        &mut self,
        sample: &Sample,
        walk: &Walk,
        kernel: &[u64],
        space: &AddressSpace,
        process: Option<&Process>,
    ) {
        let stack = self.stack(sample, &walk.frames, kernel, space, walk.incomplete);
        let counted = self.remember(sample, process, stack, walk.frames.len(), walk.incomplete);
        self.count(counted, sum_of(sample), sample.time);
    }

    /// Adds the stand-in stack that a new thread's wait for its first CPU is credited to.
    pub fn add_birth(&mut self, sample: &Sample, process: Option<&Process>) {
        let profile = &mut self.profile;
        let frame = *self.unborn_frame.get_or_insert_with(|| {
            let module = profile.add_module(Module::new(ModuleKind::Foreign, "[scheduler]", &[]));
            let frame = profile.location(module, 0);
            profile.set_name(frame, UNBORN_FRAME);
            frame
        });
        let stack = profile.stack(&[frame], None);
        self.remember(sample, process, stack, 0, None);
        self.add_repeats(sample.hash, sum_of(sample), sample.time);
    }

    /// While each thread is to count once, has a wanted thread's sample count as 1, and any other as 0.
    pub fn count_once(&mut self, sampled: &mut Sampled) {
        if let Some(wanted) = &mut self.wanted_threads {
            let sample = sampled.sample_mut();
            sample.samples = wanted.remove(&sample.tid).into();
        }
    }
}

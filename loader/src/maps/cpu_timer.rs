//! Measures the CPU time that the target's threads use, by the scheduler's own counts.

use anyhow::{Context, Result};
use aya::maps::{HashMap, MapData};
use ehbpf_ir::bpf;
use ehbpf_runtime::{Hook, MEASURE_CPU_TIME, Map, cpu_timer};

use super::{KernelUnwinder, find, programs};
use crate::host::kernel;
use crate::host::sys::bpf::{TaskIterator, TracingTarget, run_raw_tracepoint};

const FAILURE: &str = "can't measure the target's CPU time";

pub struct CpuTimer(TaskIterator);

impl CpuTimer {
    pub fn load(unwinder: &KernelUnwinder) -> Result<Self> {
        let target = TracingTarget::Iterator(kernel::types()?.task_iterator);
        let object = bpf::object(&cpu_timer(&unwinder.config))?;
        let programs = programs::load_for(Some(target), &object, |name| unwinder.maps.named(name))?;
        TaskIterator::new(find(&programs, MEASURE_CPU_TIME), None).map(Self).context(FAILURE)
    }

    /// Records how much CPU time each existing thread has used so far. The recording must have
    /// started.
    pub fn start(&self) -> Result<()> {
        self.0.run().map(drop).context(FAILURE)
    }

    /// Returns the nanoseconds of CPU time used since [`Self::start`].
    pub fn stop(&self, unwinder: &KernelUnwinder) -> Result<u64> {
        self.0.run().context(FAILURE)?;
        // The iterator skips a thread that has exited but whose task is not yet freed, so the hook
        // for freed tasks is run by hand for each thread that is left.
        let threads: HashMap<MapData, u64, u64> = unwinder.maps.typed(Map::CpuTimes)?;
        for task in Vec::from_iter(threads.keys().flatten()) {
            run_raw_tracepoint(find(&unwinder.programs, Hook::Free.program()), &[task])
                .context(FAILURE)?;
        }
        Ok(unwinder.directory.cpu_time())
    }
}

//! The kernel frames that are there only because a tracepoint is being traced.

use ehbpf_runtime::Trigger;
use foldhash::HashMap;

use crate::maps::KernelSymbols;
use crate::process::RuntimeAddress;

/// The name prefixes of the functions between a tracepoint and our BPF program, and of that program
/// itself.
const PREFIXES: [&str; 8] = [
    "bpf_prog_",
    "bpf_get_stack",
    "bpf_trace_run",
    "__bpf_trace_",
    "__traceiter_",
    "perf_trace_",
    "perf_syscall_",
    "trace_call_bpf",
];

pub struct TracerFrames {
    symbols: KernelSymbols,
    known: HashMap<RuntimeAddress, bool>,
}

impl TracerFrames {
    /// Opens the kernel's symbols. Returns `None` if no trigger is a tracepoint, or if the symbols
    /// are hidden.
    pub fn for_triggers(triggers: &[Trigger]) -> Option<Self> {
        triggers.iter().find(|trigger| trigger.is_tracepoint())?;
        Some(Self { symbols: KernelSymbols::open().ok()?, known: HashMap::default() })
    }

    /// Returns how many of these frames, from the innermost, belong to the tracing machinery.
    pub fn count(&mut self, frames: &[RuntimeAddress]) -> usize {
        let is_tracer = |&&address: &&RuntimeAddress| {
            *self.known.entry(address).or_insert_with(|| {
                let name = self.symbols.find(address).map(|symbol| symbol.name).unwrap_or_default();
                PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            })
        };
        frames.iter().take_while(is_tracer).count()
    }
}

//! The kernel frames that are there only because a tracepoint is being traced.

use foldhash::HashMap;

use crate::kernel::Symbols;

/// What the functions between a tracepoint and our own begin with, ours included.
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

pub struct Tracers {
    symbols: Symbols,
    known: HashMap<u64, bool>,
}

impl Tracers {
    /// `None` if the kernel's symbols are hidden.
    pub fn new() -> Option<Self> {
        Some(Self { symbols: Symbols::open().ok()?, known: HashMap::default() })
    }

    /// How many of these frames, from the innermost, are a tracer's.
    pub fn count(&mut self, frames: &[u64]) -> usize {
        let is_tracer = |&&address: &&u64| {
            *self.known.entry(address).or_insert_with(|| {
                let name = self.symbols.find(address).map(|symbol| symbol.name).unwrap_or_default();
                PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            })
        };
        frames.iter().take_while(is_tracer).count()
    }
}

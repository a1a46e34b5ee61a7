//! Whether anyone keeps the maps filled, and for which object.

use std::mem::size_of;

use ehbpf_ir::{MapDef, Module, ProgramType, Ptr, field};

use super::results::Failure;
use crate::Config;
use crate::generator::scratch::Scratch;
use crate::kernel::current_task;
use crate::layout::{Control, Spec};

/// Goes up with any change to what an object expects of the maps.
pub const LAYOUT_VERSION: u64 = 2;

/// A raw tracepoint program to run by hand. With the argument 1 it says that the calling thread
/// keeps the maps filled, and with 0 that nobody does.
pub const OPEN: &str = "ehbpf_open";
/// For `sched_process_exit`, which comes before the kernel closes a thread's descriptors. Once that
/// has detached the hooks, mappings would go stale unseen, so even a killed filler must be noticed.
pub const WATCH: &str = "ehbpf_watch";

/// No version changes this.
#[repr(C)]
struct State {
    /// Zero while nobody fills the maps.
    version: u64,
    sizes: u64,
    /// The address of the filling thread's task.
    filler: u64,
}

pub fn state_map() -> MapDef {
    MapDef::array("ehbpf_state", size_of::<State>() as u32, 1)
}

/// With the architecture, and the sizes of the shared structs, in case one changes and the number doesn't.
fn version(config: &Config) -> u64 {
    let shared = size_of::<Control>() + size_of::<Scratch>() + size_of::<Spec>();
    LAYOUT_VERSION
        | u64::from(ehbpf_compiler::layout::VERSION) << 16
        | (config.arch as u64) << 24
        | (shared as u64) << 32
}

fn sizes(config: &Config) -> u64 {
    let tables = u64::from(config.sizes.tables_bytes.ilog2());
    tables | u64::from(config.cpus) << 8 | u64::from(config.max_depth) << 32
}

/// Returns a failure from the function unless the maps are filled, and for this very object.
pub fn check(config: &Config, state: Ptr<'_>) {
    let (b, written) = (state.builder(), state.load(field!(State, version)));
    b.ret_if(written.eq(0).unlikely(), Failure::ENOTATTACHED.result());
    b.ret_if(written.ne(version(config)).unlikely(), Failure::EVERSION.result());
    let differs = state.load(field!(State, sizes)).ne(sizes(config));
    b.ret_if(differs.unlikely(), Failure::ESIZES.result());
}

/// [`OPEN`] and [`WATCH`], whose one map is the [`state_map`].
pub fn state_programs(config: &Config) -> Module {
    let module = Module::new();
    let map = module.map(state_map());
    module.program(OPEN, ProgramType::RawTracepoint, |b, arguments| {
        let state = b.map_value(map);
        state.store(field!(State, filler), current_task(b));
        state.store(field!(State, sizes), sizes(config));
        state
            .store(field!(State, version), b.select(arguments.load64(0).eq(0), 0, version(config)));
        b.ret(0);
    });
    module.program(WATCH, ProgramType::RawTracepoint, |b, _| {
        let (task, state) = (current_task(b), b.map_value(map));
        b.if_(state.load(field!(State, filler)).eq(task), || {
            state.store(field!(State, version), 0)
        });
        b.ret(0);
    });
    module
}

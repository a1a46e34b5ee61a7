//! The map that tells an embedder's program whether a process is keeping the other maps up to date,
//! and for which version and sizes.

use std::mem::size_of;

use ehbpf_ir::{MapDef, Module, ProgramType, Ptr, field};

use super::results::Errno;
use crate::Config;
use crate::generator::scratch::Scratch;
use crate::kernel::current_task;
use crate::layout::{Control, Spec};

/// Increment this with any change to what `ehbpf.bpf.o` expects of the maps.
pub const LAYOUT_VERSION: u64 = 4;

/// The name of a raw tracepoint program that user space runs with `BPF_PROG_TEST_RUN`. An argument
/// of 1 makes the calling thread the owner of the maps, and 0 marks them as unowned.
pub const OPEN: &str = "ehbpf_open";
/// The name of a `sched_process_exit` program that marks the maps as unowned when their owner
/// exits, even by a signal. It runs before the kernel closes the owner's descriptors, which
/// detaches the hooks and would let the mappings go stale unnoticed.
pub const WATCH: &str = "ehbpf_watch";

/// The value of [`state_map`]. Its layout must be the same in every version.
#[repr(C)]
struct AttachState {
    /// Zero while no process maintains the maps.
    version: u64,
    sizes: u64,
    /// The address of the `task_struct` of the thread that maintains the maps.
    owner: u64,
}

pub fn state_map() -> MapDef {
    MapDef::array("ehbpf_state", size_of::<AttachState>() as u32, 1)
}

/// Returns the version word. It includes the architecture and the sizes of the shared structs, in
/// case a struct changes and [`LAYOUT_VERSION`] doesn't.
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

/// Emits a return with an error unless the maps are maintained for this object's version and sizes.
pub fn check(config: &Config, state: Ptr<'_>) {
    let (b, written) = (state.builder(), state.load(field!(AttachState, version)));
    b.ret_if(written.eq(0).unlikely(), Errno::ENOTATTACHED.result());
    b.ret_if(written.ne(version(config)).unlikely(), Errno::EVERSION.result());
    let differs = state.load(field!(AttachState, sizes)).ne(sizes(config));
    b.ret_if(differs.unlikely(), Errno::ESIZES.result());
}

/// Generates [`OPEN`] and [`WATCH`]. Their only map is the [`state_map`].
pub fn state_programs(config: &Config) -> Module {
    let module = Module::new();
    let map = module.map(state_map());
    module.program(OPEN, ProgramType::RawTracepoint, |b, arguments| {
        let state = b.map_value(map);
        state.store(field!(AttachState, owner), current_task(b));
        state.store(field!(AttachState, sizes), sizes(config));
        state.store(
            field!(AttachState, version),
            b.select(arguments.load64(0).eq(0), 0, version(config)),
        );
        b.ret(0);
    });
    module.program(WATCH, ProgramType::RawTracepoint, |b, _| {
        let (task, state) = (current_task(b), b.map_value(map));
        b.if_(state.load(field!(AttachState, owner)).eq(task), || {
            state.store(field!(AttachState, version), 0)
        });
        b.ret(0);
    });
    module
}

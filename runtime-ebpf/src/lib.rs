//! The BPF programs that unwind and count stacks in the kernel, written in the compiler's IR.
//!
//! This crate makes no system call: a [`Config`] goes in, and BPF objects come out. It is a part
//! of `ehbpf`, and has no stable interface of its own.
#![doc(hidden)]

mod abi;
mod begin;
mod bytecode;
mod cache;
mod chunk;
mod clock;
mod command_line;
mod config;
mod count;
mod cpu_time;
pub mod embed;
mod extended;
mod files;
mod frame_pointer;
mod generator;
mod hooks;
mod kernel;
pub mod layout;
mod leaks;
mod lookup;
mod map_hook;
mod maps;
mod members;
mod memory;
mod notice;
mod off_cpu;
mod replay;
mod returns;
mod sample;
mod scratch;
mod simple;
mod slot;
mod snapshot;
mod space;
pub mod symbol;
mod task;
mod threads;
mod trigger;
mod unwind;
mod uprobes;
pub mod usdt;
mod walk;
mod weight;

use ehbpf_compiler::chunk::Chunk;
use ehbpf_ir::bpf;
use ehbpf_ir::{Module, ProgramType};

pub use command_line::COMMAND_LINE_BYTES;
pub use config::{Clock, Config, Filter, Namespace, Sizes, Weight};
use generator::Generator;
pub use hooks::Hook;
pub use kernel::KernelLayout;
pub use leaks::holds;
pub use maps::Map;
pub use task::{Introspection, introspection};
pub use threads::{LIST_THREADS, READ_THREAD, reading_map};
pub use trigger::Trigger;

/// A raw tracepoint program to run by hand, with an address where the caller has mapped a file, and
/// that file's [`FileCode`](layout::FileCode). It gives 0, or 1 if it should be run again.
pub const ADD_FILE: &str = "ehbpf_add_file";
/// The program of [`map_hook`].
pub const MAP_HOOK: &str = "ehbpf_map";
/// A task iterator that brings [`cpu_time`](layout::Control::cpu_time) up to date.
pub const MEASURE_CPU_TIME: &str = "ehbpf_cpu_time";
/// The program that a chunk is linked into.
pub const CHUNK: &str = "ehbpf_chunk";
/// A walker's place in [its array](Config::programs_of).
pub const WALKER_SLOT: u32 = 0;

/// Each [`Trigger::entry`], a program for each of [`Config::hooks`], and [`ADD_FILE`] if it is of
/// use. None of them uses [`Map::Tables`].
pub fn fixed_programs(config: &Config) -> Module {
    Generator::module(config, None, |g| {
        for &trigger in &config.triggers {
            g.module.program(trigger.entry(), trigger.program_type(), |b, context| {
                b.tail_call(context, g.map(config.programs_of(trigger)), WALKER_SLOT);
                b.ret(trigger.result());
            });
        }
        hooks::define(g);
        if config.finds_files() {
            files::define_add(g);
        }
    })
}

/// [`MAP_HOOK`], for `mmap_lock_released` if it is a raw tracepoint program. Any other is for the
/// return of `perf_event_mmap`, of `copy_vma` and of the system call `mremap`.
pub fn map_hook(config: &Config, program_type: ProgramType) -> Module {
    Generator::module(config, None, |g| map_hook::define(g, program_type))
}

/// [`MEASURE_CPU_TIME`].
pub fn cpu_timer(config: &Config) -> Module {
    Generator::module(config, None, cpu_time::define_measure)
}

/// [`LIST_THREADS`] and [`READ_THREAD`].
pub fn thread_readers(config: &Config) -> Module {
    Generator::module(config, None, threads::define)
}

/// [`Trigger::walker`].
pub fn walker(config: &Config, trigger: Trigger) -> Module {
    Generator::module(config, Some(trigger), |g| sample::define(g, trigger))
}

/// The object of a [`CHUNK`], for routes with this [`ticket`](layout::Route::ticket).
pub fn chunk(config: &Config, chunk: &Chunk, ticket: u32) -> Result<Vec<u8>, bpf::Error> {
    let mut code = Vec::new();
    let module = Generator::module(config, config.chunked_trigger(), |g| {
        let imported = chunk.import(g.module);
        chunk::define_driver(g, &imported, ticket);
        code = imported.code;
    });
    bpf::object_with(&module, code)
}

#[cfg(test)]
mod tests {
    use ehbpf_compiler::Arch;

    use super::*;

    /// From Linux 6.13, threads that are preempted in a uprobe may share any larger frame.
    const LARGEST_UNSHARED_FRAME: usize = 48;

    fn config(arch: Arch) -> Config {
        Config { arch, ..embed::config(1 << 20, 127, 2) }
    }

    #[test]
    fn a_uprobes_walker_has_a_tail_call() {
        for trigger in [Trigger::Probe, Trigger::Allocator] {
            assert_eq!(trigger.program_type(), ProgramType::Kprobe);
            let config = Config { triggers: vec![trigger], ..config(Arch::HOST) };
            assert!(walker(&config, trigger).to_string().contains("call TailCall"), "{trigger:?}");
        }
    }

    #[test]
    fn an_embedders_functions_have_small_frames() {
        for arch in [Arch::X86_64, Arch::Aarch64] {
            let bytes = embed::library(&config(arch)).unwrap().largest_frame;
            assert!(bytes <= LARGEST_UNSHARED_FRAME, "{arch}: {bytes}");
        }
    }
}

//! The BPF programs that unwind and count stacks in the kernel, written in the compiler's IR.
//!
//! This crate makes no system call: a [`Config`] goes in, and BPF objects come out. It is a part
//! of `ehbpf`, and has no stable interface of its own.
//!
//! `sample` has one sample from start to end. It passes through three folders in turn:
//!
//! 1. `trigger`: what runs the program, and what the sample weighs.
//! 2. `walk`: from the thread's registers to its frames.
//! 3. `record`: a count in the kernel, or a record in the ring.
//!
//! Between samples, `process` follows the target's forks, mappings and threads. All of them are
//! written with `generator`, read the kernel's structs through `kernel`, and share `layout` with
//! user space. `embed` offers the walk to other people's programs.
#![doc(hidden)]

pub mod embed;
mod generator;
mod kernel;
pub mod layout;
mod process;
mod record;
mod sample;
mod trigger;
mod walk;

use ehbpf_compiler::chunk::Chunk;
use ehbpf_ir::bpf;
use ehbpf_ir::{Module, ProgramType};

use generator::Generator;
pub use generator::config::{Clock, Config, Filter, Namespace, Sizes, Weight};
pub use generator::maps::Map;
pub use kernel::task::{Introspection, introspection};
pub use kernel::{KernelLayout, symbol};
pub use process::hooks::Hook;
pub use process::threads::{LIST_THREADS, READ_THREAD, reading_map};
use process::{cpu_time, hooks, map_hook, threads};
pub use record::command_line::COMMAND_LINE_BYTES;
pub use trigger::leaks::holds;
pub use trigger::{Trigger, usdt};
use walk::{chunk, files};

/// A raw tracepoint program to run by hand, with an address where the caller has mapped a file, and
/// that file's [`FileCode`](layout::FileCode). It gives 0, or 1 if it should be run again.
pub const ADD_FILE: &str = "ehbpf_add_file";
/// The program of [`map_hook()`].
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

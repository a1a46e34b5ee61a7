//! The BPF programs that unwind and count stacks in the kernel, written in the compiler's IR.
//!
//! This crate makes no system call: a [`Config`] goes in, and BPF objects come out. It is a part
//! of `ehbpf`, and has no stable interface of its own.
#![doc(hidden)]

mod bytecode;
mod cache;
mod chunk;
mod config;
mod count;
mod generator;
mod hooks;
mod kernel;
pub mod layout;
mod lookup;
mod maps;
mod memory;
mod replay;
mod sample;
mod scratch;
mod snapshot;
mod space;
mod task;
pub mod usdt;
mod walk;
mod x86_64;

use ehbpf_compiler::bpf;
use ehbpf_compiler::chunk::Chunk;
use ehbpf_compiler::ir::Module;

pub use config::{Config, Filter, Namespace, Sizes};
use generator::Generator;
pub use hooks::Hook;
pub use kernel::KernelLayout;
pub use maps::Map;
pub use task::{Introspection, introspection};

/// The program that is attached to perf events. It only jumps to the walker, which can so be
/// replaced: an inherited event keeps the program that it began with.
pub const ENTRY: &str = "ehbpf_entry";
/// The program that takes a sample.
pub const WALKER: &str = "ehbpf_walk";
/// The program that a chunk is linked into.
pub const CHUNK: &str = "ehbpf_chunk";
/// The walker's place in [`Map::Programs`].
pub const WALKER_SLOT: u32 = 0;

/// [`ENTRY`], and a program for each [`Hook`]. None of them uses [`Map::Tables`].
pub fn fixed_programs(config: &Config) -> Module {
    Generator::module(config, |g| {
        g.module.program(ENTRY, config.program_type, |b, context| {
            b.tail_call(context, g.map(Map::Programs), WALKER_SLOT);
            b.ret(0);
        });
        hooks::define(g);
    })
}

/// [`WALKER`].
pub fn walker(config: &Config) -> Module {
    Generator::module(config, sample::define)
}

/// The object of a [`CHUNK`], for routes with this [`ticket`](layout::Route::ticket).
pub fn chunk(config: &Config, chunk: &Chunk, ticket: u32) -> Result<Vec<u8>, bpf::Error> {
    let mut code = Vec::new();
    let module = Generator::module(config, |g| {
        let imported = chunk.import(g.module);
        chunk::define_driver(g, &imported, ticket);
        code = imported.code;
    });
    bpf::object_with(&module, code)
}

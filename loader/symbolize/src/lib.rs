//! Turns addresses into function names, files and lines.
//!
//! ```no_run
//! use ehbpf_symbolize::{Binary, Options, Symbolizer};
//!
//! let binary = Binary::open("/usr/lib/x86_64-linux-gnu/libc.so.6")?;
//! let mut symbolizer = Symbolizer::new(binary, &Options::default());
//! for frame in symbolizer.lookup(0x98930) {
//!     println!("{} {:?}:{:?}", frame.function, frame.file, frame.line);
//! }
//! # Ok::<(), ehbpf_symbolize::Error>(())
//! ```
//!
//! Input files are untrusted and may change while they are read. They are never memory-mapped,
//! and a damaged part costs only the names that it holds.

#![warn(missing_docs)]
// A hash table has a random order, and what we write must be the same in every run.
#![warn(clippy::iter_over_hash_type)]

mod aarch64;
mod binary;
mod bindings;
mod debug_files;
mod demangle;
mod draft;
mod dwarf;
mod eh_frame;
mod elf;
mod error;
mod extract;
mod frame;
mod go;
#[doc(hidden)]
pub mod https;
mod inspect;
mod intervals;
mod jit;
mod kernel;
mod limits;
mod linker_names;
mod machine;
mod options;
mod plt;
mod range;
mod root;
mod symbfile;
mod symbol_table;
mod symbolizer;
#[doc(hidden)]
pub mod way;
mod x86_64;

pub use binary::Binary;
#[doc(hidden)]
pub use bindings::Binding;
pub use debug_files::Debuginfod;
#[doc(hidden)]
pub use debug_files::{Download, SYSTEM_DIRECTORY};
pub use demangle::demangle;
#[doc(hidden)]
pub use draft::Draft;
#[doc(hidden)]
pub use dwarf::{Integer, Signature, Type};
pub use error::{Error, ErrorKind};
pub use frame::Frame;
#[doc(hidden)]
pub use inspect::{Symbol, SymbolKind};
#[doc(hidden)]
pub use jit::{JitDump, PerfMap};
#[doc(hidden)]
pub use kernel::{Kallsyms, Vmlinux, kernel_build_id};
pub use options::Options;
pub use range::{Line, Range, ReturnPad};
pub use root::Root;
#[doc(hidden)]
pub use root::descriptor_path;
pub use symbfile::{Records, Symbfile};
pub use symbolizer::Symbolizer;

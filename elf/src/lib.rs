//! Reads ELF files that are untrusted and may change while they are read.
//!
//! The `object` crate decodes each record. Its own file readers are not used, because they expect
//! whole tables in memory and set no limits. This crate never maps a file, reads only the parts
//! that are asked for, and checks each size against the file and against [`limits`] before it
//! allocates. Both classes and both byte orders are supported, and section headers are optional.
//!
//! This is a part of `ehbpf`, and has no stable interface of its own.
//!
//! ```no_run
//! use ehbpf_elf::{Elf, FileOffset, Input};
//!
//! let file = std::fs::File::open("/bin/sh")?;
//! let elf = Elf::parse(&file as &dyn Input)?;
//! println!("{:?}", elf.loads().address_of(FileOffset(0x1000)));
//! let symbols = elf.dynamic_symbols()?;
//! symbols.for_each(|symbol| println!("{:?}", symbols.name(&symbol)))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![warn(missing_docs)]

mod address;
mod compression;
mod dynamic;
mod error;
mod exports;
mod file;
mod header;
mod input;
mod lazy_bytes;
pub mod limits;
mod notes;
mod records;
mod sections;
mod segments;
mod symbols;

pub use address::{ElfAddress, FileOffset};
pub use dynamic::DynamicSection;
pub use error::Error;
pub use file::Elf;
pub use header::{FileHeader, has_magic};
pub use input::Input;
pub use lazy_bytes::LazyBytes;
pub use notes::{BuildIds, ElfNote};
/// The constants of the ELF standard, such as `PT_LOAD`.
pub use object::elf as abi;
pub use records::{ElfSymbol, RecordFormat, Relocation};
pub use sections::Section;
pub use segments::{ElfSegment, LoadSegments, PAGE_SIZES};
pub use symbols::SymbolTable;

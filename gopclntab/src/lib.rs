//! Reads `.gopclntab`, the table that the Go runtime keeps for its own tracebacks.
//!
//! The table survives stripping, and has each function's name, stack heights, lines and inlined calls.
//! Go 1.18 and later are supported, in 64-bit little-endian ELF files. All addresses are ELF addresses.
//!
//! This is a part of `ehbpf`, and has no stable interface of its own.
//!
//! ```no_run
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let elf = std::fs::read("server")?;
//! if let Some(table) = ehbpf_gopclntab::PcLineTable::parse(&elf)? {
//!     for function in table.functions() {
//!         println!("{:x} {}", function.start(), String::from_utf8_lossy(function.name()));
//!     }
//! }
//! # Ok(()) }
//! ```
#![doc(hidden)]

mod bytes;
mod confirm;
mod function;
mod header;
mod location;
mod memory;
mod pc_values;
mod positions;
mod table;

pub use function::{GoFrame, GoFunction, InlinedCall};
pub use location::{TableLocation, has_go_sections, table_section};
pub use pc_values::PcValues;
pub use positions::SourcePositions;
pub use table::PcLineTable;

/// Why a Go binary's table can't be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The table's magic number is not that of Go 1.18 or later.
    #[error("the .gopclntab has format {0:#x}; only those of Go 1.18 and later are supported")]
    UnsupportedFormat(u32),
    /// The header is cut short, or points outside the file.
    #[error("the header of the .gopclntab is corrupt")]
    CorruptHeader,
    /// Neither the header nor the runtime's module data says where the code starts.
    #[error("the .gopclntab has no start address, and the Go module data is missing")]
    NoTextStart,
}

//! Names for code that a process generates at run time.

mod history;
mod jitdump;
mod perf_map;

pub use jitdump::JitDump;
pub use perf_map::PerfMap;

use std::fs::File;
use std::io;

use crate::byte_source::ByteSource;
use crate::limits;

/// Returns the part of the file that has been written so far. A FIFO or a device is refused.
fn snapshot(file: File) -> io::Result<ByteSource> {
    let source = ByteSource::from_file(file)?;
    limits::check_file(source.len())?;
    Ok(source)
}

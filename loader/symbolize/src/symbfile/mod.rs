//! The symbfile format of the OpenTelemetry eBPF profiler: a magic word, and then protobuf records,
//! each preceded by its length and its type.

mod messages;
mod read;
mod write;

pub use read::Symbfile;
pub use write::Records;

const MAGIC: &[u8; 8] = b"symbfile";
const MAX_RECORD_BYTES: u64 = 16 << 20;

/// The start of the string that holds the build ID. The format has no field for that, so it is
/// stored as a string that no record refers to.
const BUILD_ID_PREFIX: &str = "ehbpf-build-id-v1:";

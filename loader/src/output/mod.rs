//! Writes a profile in each output format, and reads saved profiles back.

mod destination;
mod firefox;
mod focus;
mod folded;
mod format;
mod label;
pub mod otlp;
mod outlet;
pub mod pprof;
pub(crate) mod render;
mod request;
mod rescue;
pub(crate) mod saved;
mod span;
mod stacks;
mod stand_ins;
mod svg;
mod threads;
mod top;

pub(crate) use destination::act;
pub use destination::{Destination, write_whole};
pub use focus::Focus;
pub use format::Format;
pub(crate) use outlet::{create_directory, remove_file};
pub(crate) use request::gzip;
pub use request::{OutputRequest, Outputs, UsageError};
pub(crate) use rescue::spare_paths;
pub use saved::{profiles_in, read_profile};
pub use span::Span;
pub use stacks::Baseline;
pub use threads::{ThreadStates, write_threads};

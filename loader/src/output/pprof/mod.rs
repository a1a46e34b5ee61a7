//! pprof, which is also the format of our saved recordings. `docs/outputs.md` has our conventions.

mod message;
mod read;
mod write;

pub(super) use read::decode;
pub use write::encode;

/// A comment of this and [`VERSION`] marks a profile as ours.
const VERSION_COMMENT: &str = "ehbpf format ";
const VERSION: u32 = 1;
const TITLE_COMMENT: &str = "title: ";
/// The id follows of a mapping that came from another tool, and so has no ELF addresses.
const FOREIGN_COMMENT: &str = "foreign mapping ";

/// perf's name for a kernel mapping that starts at `_text`.
const KERNEL_MAPPING: &str = "[kernel.kallsyms]_text";
/// The pid and `]` follow.
const JIT_MAPPING: &str = "[jit:";

const NANOSECONDS: &str = "nanoseconds";

/// The keys of a sample's labels.
mod key {
    pub const ROOT: &str = "group";
    pub const PID: &str = "pid";
    pub const TID: &str = "tid";
    pub const THREAD: &str = "thread";
    pub const CONTAINER: &str = "container";
    /// Since the start of the profile.
    pub const TIME: &str = "time";
}

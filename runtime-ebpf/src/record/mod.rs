//! What becomes of a finished walk: a count in the kernel, or a record in the ring for user space.

pub mod command_line;
pub mod count;
pub mod notice;
pub mod snapshot;

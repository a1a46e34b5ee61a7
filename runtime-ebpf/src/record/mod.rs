//! Records a finished walk, either as a count in the kernel or in the ring buffer for user space.

pub mod command_line;
pub mod count;
pub mod notice;
pub mod queue;
pub mod snapshot;

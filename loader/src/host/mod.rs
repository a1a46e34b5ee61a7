//! The machine and the user: system calls, facts about the kernel, the caller under `sudo`, and what
//! is said on standard error.

mod caller;
pub mod kernel;
pub(crate) mod messages;
pub(crate) mod quantities;
pub mod sys;
pub(crate) mod text;
mod warnings;

pub use caller::Caller;
pub use warnings::Warnings;

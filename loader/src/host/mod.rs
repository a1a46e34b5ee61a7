//! The host machine and its user: system calls, facts about the kernel, the user who ran `sudo`,
//! and messages on standard error.

mod caller;
pub mod kernel;
pub(crate) mod messages;
pub(crate) mod quantities;
pub mod sys;
pub(crate) mod text;
mod warnings;

pub use caller::Caller;
pub use warnings::Warnings;

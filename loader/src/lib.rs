//! A profiler that unwinds stacks inside the kernel, with no frame pointers.

mod agent;
#[doc(hidden)]
pub mod attach;
mod binary;
mod cache;
#[doc(hidden)]
pub mod chunks;
#[doc(hidden)]
pub mod cli;
pub mod embed;
#[doc(hidden)]
pub mod kernel;
#[doc(hidden)]
pub mod output;
#[doc(hidden)]
pub mod probe;
mod process;
#[doc(hidden)]
pub mod profile;
mod record;
mod sample;
#[doc(hidden)]
pub mod sys;

//! Follows the target's processes and threads between samples.

pub mod cpu_time;
pub mod hooks;
pub mod map_hook;
pub mod members;
pub mod space;
pub mod threads;

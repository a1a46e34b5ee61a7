//! What the tests that need a kernel share: the workloads, their scoring, and QEMU guests.

pub mod batch;
pub mod cases;
pub mod cross;
pub mod guest;
pub mod machine;
pub mod oracle;
// This is a module because `cargo package --workspace` refuses an unpublished dependency.
#[path = "../skip/src/lib.rs"]
mod skip;
pub mod workloads;

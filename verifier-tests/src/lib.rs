//! What the tests that need a kernel share: the workloads, their scoring, and QEMU guests.

pub mod batch;
pub mod cases;
pub mod cross;
pub mod guest;
pub mod machine;
pub mod oracle;
// Not a dependency: `cargo package --workspace` refuses one that is never published.
#[path = "../skip/src/lib.rs"]
mod skip;
pub mod workloads;

//! CPython's frames, from its binary and its memory. `docs/internals/python.md` explains them.
//!
//! [`recognize`] turns a binary into a [`Description`]. From that, `ehbpf-runtime` generates BPF that
//! reads a thread's *chain* of frames, and a [`Reader`] reads the same in user space. [`pair`] then puts
//! each Python frame in its place among the native ones.
//!
//! This crate makes no system call. It is a part of `ehbpf`, and has no stable interface of its own.

#![doc(hidden)]

mod chain;
mod code;
mod debug_offsets;
mod description;
mod layout;
mod lines;
mod pairing;
mod reader;

pub use chain::{Ending, Link, PythonFrame};
pub use code::{Code, Contents, Part};
pub use description::{Description, Recognized, launcher_slot, recognize};
pub use layout::*;
pub use lines::line_at;
pub use pairing::{NativeFrame, Outcome, Paired, Role, pair};
pub use reader::{Reader, ThreadState};

//! The IR, its back end and the interpreter.

mod interpreter;
mod random_program;
mod snapshots;
mod validation;

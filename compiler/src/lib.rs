//! Compiles call frame information into unwind tables and BPF.
//!
//! An x86-64 or aarch64 executable or shared library goes in, and an [`Artifact`] comes out. Its
//! [`Table`] gives the [`Rule`] at any address, and a [`Walker`] follows the rules through a
//! captured stack.
//!
//! ```
//! use ehbpf_compiler::elf::Headers;
//! use ehbpf_compiler::{Artifact, Code, Outcome, Registers, Walker, compile};
//!
//! let elf = std::fs::read("/bin/sh")?;
//! let artifact = compile(&elf)?;
//!
//! // Nothing calls a program's entry point.
//! let entry = Headers::read(&elf)?.entry;
//! assert!(artifact.table().lookup(entry).is_some_and(|rule| rule.is_outermost()));
//!
//! // So a stack that starts there is whole, without a byte of memory being read.
//! let mut walker = Walker::new(128);
//! let code = Code::Table { table: artifact.table(), bias: 0 };
//! let stack = walker.walk(&Registers::new(entry, 0x7000, 0), |_| None, |_| code);
//! assert_eq!((stack.frames.len(), stack.outcome), (1, Outcome::Whole));
//!
//! // An artifact can be stored, and knows the file that it came from.
//! let stored = Artifact::from_bytes(&artifact.to_bytes())?;
//! assert!(stored.matches(&elf, None)?);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Stack::proved`] checks a stack against the machine code, and cuts it where wrong unwind
//! information has led the walk astray. The example `walk` unwinds a live process.
#![warn(missing_docs)]
// Hash tables iterate in random order, but our output must be the same in every run.
#![warn(clippy::iter_over_hash_type)]

pub mod arch;
pub mod elf;

mod artifact;
mod cfi;
mod check;
mod compile;
mod error;
mod notation;
mod proof;
mod rule;
mod table;
mod walk;

pub use arch::Arch;
pub use artifact::{Artifact, Summary};
pub use check::{Fault, Finding, Report, check};
pub use compile::{compile, compile_from};
pub use error::Error;
pub use expression::Expression;
pub use proof::{MachineCode, Witness, first_impossible_caller};
pub use rule::{Cfa, Frame, Register, RegisterRule, Row, Rule, Source};
#[doc(hidden)]
pub use table::ChainMap;
pub use table::Table;
pub use walk::{Code, FrameAddress, Incomplete, Outcome, Registers, Stack, Walker};

// The rest is for ehbpf's own crates, and may change at any time.
#[doc(hidden)]
pub mod amend;
#[doc(hidden)]
pub mod chunk;
#[doc(hidden)]
pub mod expression;
#[doc(hidden)]
pub mod jit;
#[doc(hidden)]
pub mod rows;
#[doc(hidden)]
pub mod synth;
#[doc(hidden)]
pub use {
    artifact::ArtifactKey,
    compile::{Analysis, CallFrames, compile_with},
    table::layout,
};

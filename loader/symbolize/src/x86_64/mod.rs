//! Decodes the x86-64 instructions that the symbolizer needs.

pub(crate) mod calls;
pub(crate) mod plt;
pub(crate) mod steps;

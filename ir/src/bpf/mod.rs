//! The back end: IR to BPF instructions, objects, and programs ready to load.
//!
//! A function goes through `flow` (a tidy graph), `ssa` (variables become values), `select`
//! (instructions on virtual registers), `allocate` (regalloc2) and `emit` (layout and jumps).

mod allocate;
mod btf;
mod disassemble;
mod elf;
mod emit;
mod flow;
pub mod insn;
pub mod interpret;
mod library;
mod link;
mod select;
mod ssa;

use cranelift_entity::PrimaryMap;

pub use disassemble::{Listing, disassemble};
pub use elf::{LICENSE, object, object_with};
pub use insn::Insn;
pub use library::{Library, library};
pub use link::{FuncInfo, Linked, LinkedProgram, link};

use crate::{FuncId, Function, MapId, Module};

/// The stack size limit for a program and all that it calls, in bytes.
pub const STACK_LIMIT: usize = 512;
/// The most call frames that a program may have, including its own.
const FRAME_LIMIT: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] crate::Invalid),
    #[error("`{function}` needs {bytes} bytes of stack, and BPF has {STACK_LIMIT}")]
    StackLimit { function: String, bytes: usize },
    #[error("`{function}` jumps over {distance} instructions, and a BPF jump has 16 bits")]
    JumpLimit { function: String, distance: usize },
    #[error("register allocation failed in `{function}`: {cause}")]
    Allocation { function: String, cause: regalloc2::RegAllocError },
    #[error("can't write the BPF object: {0}")]
    Write(#[from] object::write::Error),
    #[error("can't link the BPF object: {0}")]
    Link(String),
}

/// One compiled function.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CompiledFunction {
    pub insns: Vec<Insn>,
    /// The relocations: the index of each instruction that the linker completes, and its target.
    pub references: Vec<(usize, RelocationTarget)>,
    pub stack_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RelocationTarget {
    Map(MapId),
    Function(FuncId),
}

/// Validates and compiles every function of a module. An import's code is empty.
pub fn compile(module: &Module) -> Result<PrimaryMap<FuncId, CompiledFunction>, Error> {
    crate::validate(module)?;
    module.functions().values().map(compile_function).collect()
}

fn compile_function(function: &Function) -> Result<CompiledFunction, Error> {
    if function.is_import() {
        return Ok(CompiledFunction::default());
    }
    let mut source = function.clone();
    // SSA construction may make a branch constant, and folding that may make others constant, so
    // repeat.
    let (function, joins) = loop {
        let mut function = source.clone();
        flow::tidy(&mut function);
        let joins = ssa::construct(&mut function)?;
        if !flow::fold_branches(&mut source, &function) {
            break (function, joins);
        }
    };
    let selected = select::select(&function, &joins)?;
    let allocation = allocate::allocate(&selected)
        .map_err(|cause| Error::Allocation { function: function.name.clone(), cause })?;
    emit::emit(&function.name, &selected, &allocation)
}

fn check_stack(function: &str, bytes: usize) -> Result<(), Error> {
    match bytes {
        0..=STACK_LIMIT => Ok(()),
        _ => Err(Error::StackLimit { function: function.to_owned(), bytes }),
    }
}

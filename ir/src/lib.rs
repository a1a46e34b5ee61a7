//! The typed IR in which all of ehbpf's BPF is written. `docs/internals/ir.md` is its manual.
//!
//! ```
//! use ehbpf_ir::{MapDef, Module, ProgramType};
//!
//! let module = Module::new();
//! let total = module.map(MapDef::array("total", 8, 1));
//! module.program("sum", ProgramType::RawTracepoint, |b, _context| {
//!     let sum = b.var(0);
//!     b.for_range(0, 10, |i, _| sum.set(sum + i * i));
//!     b.map_value(total).store64(0, sum);
//!     b.ret(0);
//! });
//! let elf = ehbpf_ir::bpf::object(&module)?;
//! # Ok::<(), ehbpf_ir::bpf::Error>(())
//! ```
// Hash tables iterate in random order, but our output must be the same in every run.
#![warn(clippy::iter_over_hash_type)]

pub mod bpf;

mod builder;
mod condition;
mod control;
mod field;
mod function;
mod helper;
mod instruction;
mod int;
mod map;
mod module;
mod pointer;
mod text;
mod validate;

pub use builder::{Arg, Builder, CallArgs};
pub use condition::Cond;
pub use control::{BlockScope, Label, Loop, Switch};
pub use field::Field;
pub use function::{Block, BlockData, Function, Linkage, Param, ProgramType, Slot, Variable};
pub use helper::Helper;
pub use instruction::{
    AtomicOp, BinaryOp, Callee, Compare, Constant, Inst, MemoryOperand, Operand, Terminator, Type,
    Value, Width,
};
pub use int::{Int, IntoInt, Var};
pub use map::{MapDef, MapId, MapType};
pub use module::{FuncId, Module};
pub use pointer::{Ptr, PtrVar};
pub use validate::{Invalid, validate};

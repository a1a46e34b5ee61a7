//! Chunks: the rows of a binary as BPF code. `docs/internals/engines.md` describes them.
//!
//! A chunk covers some pages of a binary's code. It knows no map and no program type, and offers
//! two global functions, to which the runtime links a driver when it loads the chunk:
//!
//! - `find(address)` gives the [`RuleWord`] of an ELF address, or [`ELSEWHERE`].
//! - `step(operand, &mut StepState)` applies the extended rule that has this operand, and gives a
//!   [`Stepped`].

mod aarch64;
mod cluster;
mod cost;
mod format;
mod plan;
mod record;
mod run;
mod tree;
mod x86_64;

use std::fmt::Write;
use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use cost::VERIFIER_BUDGET;
pub use plan::ChunkPlan;
pub use run::Runner;

use crate::Table;
use crate::elf::Image;
use crate::expression::MAX_STACK;
use crate::layout::{CELLS, KIND_MASK, RuleWord};
use ehbpf_ir::bpf::{self, CompiledFunction, Insn, Listing, RelocationTarget, insn};
use ehbpf_ir::{FuncId, Module, Param};

/// Code is given to chunks in pages of 4 KiB.
pub const PAGE_SHIFT: u32 = 12;
/// What `find` returns for an address in a page that its chunk doesn't cover. No rule has this
/// kind.
pub const ELSEWHERE: RuleWord = RuleWord(KIND_MASK);

/// A frame's registers, indexed by the table's cell numbers.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct StepRegisters {
    pub values: [u64; CELLS],
    /// A bitmap of the entries of `values` that are known.
    pub known: u64,
}

/// What `step` works on.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct StepState {
    /// The frame's registers, which must include the load bias and a known sp. A successful step
    /// replaces them with the caller's.
    pub frame: StepRegisters,
    /// The bits of a return address that are part of the address. Not read on x86-64.
    pub address_mask: u64,
    caller: StepRegisters,
    /// Where an expression's stack is spilled across a branch.
    stack: [u64; MAX_STACK],
}

/// What `step` returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stepped {
    /// The table walker must unwind this frame. Either the rule failed, and the walker will report
    /// why, or the caller is on a lower stack, or the rule has a loop or is too long for a chunk.
    Declined,
    Caller,
    /// The frame was a signal trampoline's, and the caller's pc is exact.
    Interrupted,
    Outermost,
}

/// Which of a chunk's two entry points a function belongs to. It has the same signature as that
/// entry point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum EntryPoint {
    Find,
    Step,
}

impl EntryPoint {
    fn params(self) -> &'static [Param] {
        match self {
            Self::Find => &[Param::Int],
            Self::Step => &[Param::Int, Param::Memory(size_of::<StepState>() as u32)],
        }
    }

    fn name(self, index: usize) -> String {
        match self {
            Self::Find => format!("chunk_find{index}"),
            Self::Step => format!("chunk_step{index}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    pages: Vec<Range<u64>>,
    /// Callees come first, so the last of each role is its entry point. A call's immediate is the
    /// index of its callee.
    functions: Vec<(EntryPoint, Vec<Insn>)>,
}

/// A chunk's functions, as declared in a module.
pub struct Imported {
    pub find: FuncId,
    pub step: FuncId,
    /// The functions' code, to pass to [`bpf::object_with`].
    pub code: Vec<(FuncId, CompiledFunction)>,
}

fn callee(insn: Insn) -> Option<usize> {
    (insn.code == insn::CALL && insn.src() == insn::PSEUDO_CALL).then_some(insn.imm as usize)
}

impl Chunk {
    /// Returns the ELF addresses that the chunk covers, as sorted ranges of whole pages.
    pub fn pages(&self) -> &[Range<u64>] {
        &self.pages
    }

    pub fn instructions(&self) -> usize {
        self.functions.iter().map(|(_, insns)| insns.len()).sum()
    }

    pub fn import(&self, module: &Module) -> Imported {
        let mut code: Vec<(FuncId, CompiledFunction)> = Vec::new();
        for (index, (role, insns)) in self.functions.iter().enumerate() {
            let mut function =
                CompiledFunction { insns: insns.clone(), ..CompiledFunction::default() };
            for (at, insn) in function.insns.iter_mut().enumerate() {
                if let Some(callee) = callee(*insn) {
                    function.references.push((at, RelocationTarget::Function(code[callee].0)));
                    insn.imm = -1;
                }
            }
            code.push((module.import(&role.name(index), role.params()), function));
        }
        let [find, step] =
            [EntryPoint::Find, EntryPoint::Step].map(|role| code[self.entry(role)].0);
        Imported { find, step, code }
    }

    fn entry(&self, role: EntryPoint) -> usize {
        let entry = self.functions.iter().rposition(|function| function.0 == role);
        entry.expect("a chunk has both entry points")
    }
}

/// All the chunks of one binary. Together they cover every row of its table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chunks(Vec<Chunk>);

impl Chunks {
    /// Compiles a table to chunks. `image` provides the call graph. Without it, chunks are split in
    /// order of address, which costs a walk more tail calls.
    pub fn compile(table: &Table, image: Option<&Image<'_>>) -> Result<Self, bpf::Error> {
        let plan = ChunkPlan::new(table, image);
        (0..plan.pages().len()).map(|index| plan.compile(index)).collect::<Result<_, _>>().map(Self)
    }

    pub fn instructions(&self) -> usize {
        self.iter().map(Chunk::instructions).sum()
    }

    /// Reconstructs the plan by which these chunks were compiled from `table`.
    pub fn plan<'t>(&self, table: &'t Table) -> ChunkPlan<'t> {
        ChunkPlan::of_pages(table, self.iter().map(|chunk| chunk.pages.clone()).collect())
    }

    pub fn listing(&self) -> String {
        let mut out = String::new();
        for (number, chunk) in self.iter().enumerate() {
            let pages: String = chunk.pages.iter().map(|pages| format!(" {pages:#x?}")).collect();
            let _ = writeln!(out, "chunk {number}:{pages}");
            let name = |index: usize| chunk.functions[index].0.name(index);
            for (index, (_, insns)) in chunk.functions.iter().enumerate() {
                let _ = writeln!(out, "{}:", name(index));
                for (at, text) in Listing(insns).lines() {
                    let call = callee(insns[at]).map(|callee| format!("call {}", name(callee)));
                    let _ = writeln!(out, "{at:5}: {}", call.unwrap_or(text));
                }
            }
        }
        out
    }
}

impl std::ops::Deref for Chunks {
    type Target = [Chunk];

    fn deref(&self) -> &[Chunk] {
        &self.0
    }
}

//! BPF on virtual registers, as regalloc2 sees it.

use regalloc2::{
    Block, Inst, InstRange, MachineEnv, Operand, Output, PReg, PRegSet, RegAllocError, RegClass,
    RegallocOptions, VReg,
};

use super::Insn;
use crate::{Callee, Compare, Constant};

/// Where an instruction's register field comes from.
#[derive(Clone, Copy, Debug)]
pub(super) enum RegisterField {
    /// The operand with this index.
    Operand(usize),
    Fixed(u8),
}

#[derive(Clone, Debug)]
pub(super) enum MachineOp {
    /// Defines the function's parameters, and emits no code.
    Enter,
    /// One instruction, with its destination and source still to fill in.
    Plain(Insn, RegisterField, RegisterField),
    Constant(Constant),
    /// Constant arguments go straight to their registers, which the call clobbers anyway.
    Call(Callee, Vec<(u8, Constant)>),
    Jump,
    /// Compares with the immediate, or else with the second operand.
    Branch(Compare, Option<i32>),
    /// Returns the constant, or else the operand.
    Return(Option<Constant>),
}

#[derive(Default)]
pub(super) struct SelectedBlock {
    pub insts: std::ops::Range<usize>,
    pub successors: Vec<Block>,
    pub predecessors: Vec<Block>,
    pub params: Vec<VReg>,
    pub args: Vec<VReg>,
    pub cold: bool,
}

#[derive(Default)]
pub(super) struct Selected {
    pub insts: Vec<(MachineOp, Vec<Operand>)>,
    pub blocks: Vec<SelectedBlock>,
    pub registers: usize,
    /// Each stack slot's offset from the frame pointer. Spill slots go below them all.
    pub slot_offsets: Vec<i32>,
    pub slot_bytes: usize,
}

pub(super) const fn physical(number: usize) -> PReg {
    PReg::new(number, RegClass::Int)
}

fn register_set(numbers: std::ops::RangeInclusive<usize>) -> PRegSet {
    numbers.map(physical).collect()
}

pub(super) fn allocate(selected: &Selected) -> Result<Output, RegAllocError> {
    let none = PRegSet::empty();
    let machine = MachineEnv {
        // Prefer r0 to r5, because the JIT has to save r6 to r9 in any function that uses them.
        preferred_regs_by_class: [register_set(0..=5), none, none],
        non_preferred_regs_by_class: [register_set(6..=9), none, none],
        scratch_by_class: [None; 3],
        fixed_stack_slots: Vec::new(),
    };
    regalloc2::run(selected, &machine, &RegallocOptions::default())
}

impl regalloc2::Function for Selected {
    fn num_insts(&self) -> usize {
        self.insts.len()
    }

    fn num_blocks(&self) -> usize {
        self.blocks.len()
    }

    fn entry_block(&self) -> Block {
        Block::new(0)
    }

    fn block_insns(&self, block: Block) -> InstRange {
        let insts = &self.blocks[block.index()].insts;
        InstRange::new(Inst::new(insts.start), Inst::new(insts.end))
    }

    fn block_succs(&self, block: Block) -> &[Block] {
        &self.blocks[block.index()].successors
    }

    fn block_preds(&self, block: Block) -> &[Block] {
        &self.blocks[block.index()].predecessors
    }

    fn block_params(&self, block: Block) -> &[VReg] {
        &self.blocks[block.index()].params
    }

    fn is_block_cold(&self, block: Block) -> bool {
        self.blocks[block.index()].cold
    }

    fn is_ret(&self, inst: Inst) -> bool {
        matches!(self.insts[inst.index()].0, MachineOp::Return(_))
    }

    fn is_branch(&self, inst: Inst) -> bool {
        matches!(self.insts[inst.index()].0, MachineOp::Jump | MachineOp::Branch(..))
    }

    fn branch_blockparams(&self, block: Block, _: Inst, _: usize) -> &[VReg] {
        &self.blocks[block.index()].args
    }

    fn inst_operands(&self, inst: Inst) -> &[Operand] {
        &self.insts[inst.index()].1
    }

    fn inst_clobbers(&self, inst: Inst) -> PRegSet {
        match self.insts[inst.index()].0 {
            MachineOp::Call(..) => register_set(1..=5),
            _ => PRegSet::empty(),
        }
    }

    fn num_vregs(&self) -> usize {
        self.registers
    }

    fn spillslot_size(&self, _: RegClass) -> usize {
        1
    }
}

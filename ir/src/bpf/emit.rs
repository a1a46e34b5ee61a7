//! Writes the final instructions: registers filled in, blocks laid out, jumps resolved.

use cranelift_entity::EntityRef;
use regalloc2::{Allocation, Block, Edit, Function, InstOrEdit, Output};

use super::allocate::{MachineOp, RegisterField, Selected};
use super::insn::{
    self, ALU32, ALU64, BY_REGISTER, FRAME_POINTER, JMP, LDX, MEM, MOV, STX, size_bits,
};
use super::{CompiledFunction, Error, Insn, RelocationTarget, check_stack};
use crate::{BinaryOp, Callee, Compare, Constant, Width};

/// A block's instructions, without the jumps that depend on the layout.
#[derive(Default)]
struct EmittedBlock {
    code: CompiledFunction,
    /// The block's final comparison, and its instruction without the operation bits.
    branch: Option<(Compare, Insn)>,
    successors: Vec<usize>,
}

pub(super) fn emit(
    name: &str,
    selected: &Selected,
    allocation: &Output,
) -> Result<CompiledFunction, Error> {
    let stack_bytes = selected.slot_bytes + 8 * allocation.num_spillslots;
    check_stack(name, stack_bytes)?;
    let mut blocks: Vec<_> = (0..selected.blocks.len())
        .map(|block| EmittedBlock::new(selected, allocation, block))
        .collect();
    thread_jumps(&mut blocks);
    let mut order = reachable(&blocks);
    order.sort_by_key(|&block| (selected.blocks[block].cold, block));

    let mut code = CompiledFunction { stack_bytes, ..CompiledFunction::default() };
    let mut starts = vec![0; blocks.len()];
    let mut jumps = Vec::new();
    for (position, &block) in order.iter().enumerate() {
        let emitted = &blocks[block];
        let start = code.insns.len();
        starts[block] = start;
        code.references
            .extend(emitted.code.references.iter().map(|&(at, symbol)| (start + at, symbol)));
        code.insns.extend(&emitted.code.insns);

        let next = order.get(position + 1).copied();
        let mut jump = |insn, target| {
            jumps.push((code.insns.len(), target));
            code.insns.push(insn);
        };
        let mut otherwise = emitted.successors.last().copied();
        if let (Some((compare, insn)), &[holds, fails]) = (emitted.branch, &emitted.successors[..])
        {
            let is_cold = |block: usize| selected.blocks[block].cold;
            let prefer_negated =
                next == Some(holds) || next != Some(fails) && is_cold(holds) && !is_cold(fails);
            let (compare, target, rest) = match compare.negated() {
                Some(negated) if prefer_negated => (negated, fails, holds),
                _ => (compare, holds, fails),
            };
            jump(Insn { code: insn.code | compare as u8, ..insn }, target);
            otherwise = Some(rest);
        }
        if let Some(target) = otherwise.filter(|&target| Some(target) != next) {
            jump(Insn::new(insn::JUMP, 0, 0, 0, 0), target);
        }
    }
    for (at, target) in jumps {
        let distance = starts[target] as isize - at as isize - 1;
        code.insns[at].offset = i16::try_from(distance).map_err(|_| Error::JumpLimit {
            function: name.to_owned(),
            distance: distance.unsigned_abs(),
        })?;
    }
    Ok(code)
}

/// Redirects jumps past the blocks that are still empty after register allocation.
fn thread_jumps(blocks: &mut [EmittedBlock]) {
    for block in (0..blocks.len()).rev() {
        for index in 0..blocks[block].successors.len() {
            // Bounded, since empty blocks can form a cycle.
            for _ in 0..blocks.len() {
                let target = &blocks[blocks[block].successors[index]];
                match target.successors[..] {
                    [next] if target.code.insns.is_empty() => {
                        blocks[block].successors[index] = next
                    }
                    _ => break,
                }
            }
        }
    }
}

fn reachable(blocks: &[EmittedBlock]) -> Vec<usize> {
    let mut seen = vec![false; blocks.len()];
    let mut pending = vec![0];
    while let Some(block) = pending.pop() {
        if !std::mem::replace(&mut seen[block], true) {
            pending.extend(&blocks[block].successors);
        }
    }
    (0..blocks.len()).filter(|&block| seen[block]).collect()
}

fn number(allocation: Allocation) -> u8 {
    allocation.as_reg().expect("every operand asks for a register").hw_enc() as u8
}

impl EmittedBlock {
    fn new(selected: &Selected, allocation: &Output, block: usize) -> Self {
        let successors =
            selected.blocks[block].successors.iter().map(|target| target.index()).collect();
        let mut emitted = Self { successors, ..Self::default() };
        let last = selected.block_insns(Block::new(block)).last();
        let is_branch = matches!(selected.insts[last.index()].0, MachineOp::Branch(..));
        let compared = if is_branch { allocation.inst_allocs(last) } else { &[] };
        for step in allocation.block_insts_and_edits(selected, Block::new(block)) {
            match step {
                InstOrEdit::Edit(&Edit::Move { from, to }) => {
                    // Before Linux 6.8, a comparison bounds a register's spilled copy only if a move has
                    // given the register an id. The kernel's JIT drops a move to itself.
                    if to.is_stack() && compared.contains(&from) {
                        emitted.copy(selected, from, from);
                    }
                    emitted.copy(selected, from, to)
                }
                InstOrEdit::Inst(inst) => {
                    emitted.op(
                        selected,
                        &selected.insts[inst.index()].0,
                        allocation.inst_allocs(inst),
                    );
                }
            }
        }
        emitted
    }

    fn push(&mut self, code: u8, dst: u8, src: u8, offset: i16, imm: i32) {
        self.code.insns.push(Insn::new(code, dst, src, offset, imm));
    }

    fn refer(&mut self, symbol: RelocationTarget) {
        self.code.references.push((self.code.insns.len(), symbol));
    }

    /// Emits a move, spill or reload. Spills are 8 bytes wide, because the verifier forgets what a
    /// narrower one held.
    fn copy(&mut self, selected: &Selected, from: Allocation, to: Allocation) {
        let offset = |place: Allocation| {
            place.as_stack().map(|spill| -((selected.slot_bytes + 8 * (spill.index() + 1)) as i16))
        };
        let access = MEM | size_bits(Width::U64);
        match (offset(from), offset(to)) {
            (Some(offset), _) => self.push(LDX | access, number(to), FRAME_POINTER, offset, 0),
            (_, Some(offset)) => self.push(STX | access, FRAME_POINTER, number(from), offset, 0),
            (None, None) => self.push(ALU64 | MOV | BY_REGISTER, number(to), number(from), 0, 0),
        }
    }

    fn op(&mut self, selected: &Selected, op: &MachineOp, operands: &[Allocation]) {
        let field = |register| match register {
            RegisterField::Operand(index) => number(operands[index]),
            RegisterField::Fixed(number) => number,
        };
        match *op {
            MachineOp::Enter | MachineOp::Jump => {}
            MachineOp::Plain(insn, dst, src) => {
                self.push(insn.code, field(dst), field(src), insn.offset, insn.imm)
            }
            MachineOp::Constant(constant) => self.constant(selected, number(operands[0]), constant),
            MachineOp::Call(callee, ref constants) => {
                for &(register, constant) in constants {
                    self.constant(selected, register, constant);
                }
                match callee {
                    Callee::Helper(helper) => self.push(insn::CALL, 0, 0, 0, helper as i32),
                    Callee::Function(function) => {
                        self.refer(RelocationTarget::Function(function));
                        self.push(insn::CALL, 0, insn::PSEUDO_CALL, 0, -1);
                    }
                }
            }
            MachineOp::Branch(compare, imm) => {
                let lhs = number(operands[0]);
                let insn = match imm {
                    Some(imm) => Insn::new(JMP, lhs, 0, 0, imm),
                    None => Insn::new(JMP | BY_REGISTER, lhs, number(operands[1]), 0, 0),
                };
                self.branch = Some((compare, insn));
            }
            MachineOp::Return(constant) => {
                if let Some(constant) = constant {
                    self.constant(selected, 0, constant);
                }
                self.push(insn::EXIT, 0, 0, 0, 0);
            }
        }
    }

    fn constant(&mut self, selected: &Selected, dst: u8, constant: Constant) {
        match constant {
            Constant::Int(value) if i32::try_from(value).is_ok() => {
                self.push(ALU64 | MOV, dst, 0, 0, value as i32)
            }
            Constant::Int(value) if u32::try_from(value).is_ok() => {
                self.push(ALU32 | MOV, dst, 0, 0, value as i32)
            }
            Constant::Int(value) => self.wide(dst, 0, value as i32, (value >> 32) as i32),
            Constant::Slot(slot, offset) => {
                let offset = selected.slot_offsets[slot.index()].wrapping_add(offset);
                self.push(ALU64 | MOV | BY_REGISTER, dst, FRAME_POINTER, 0, 0);
                self.push(ALU64 | BinaryOp::Add as u8, dst, 0, 0, offset);
            }
            Constant::Map(map) => {
                self.refer(RelocationTarget::Map(map));
                self.wide(dst, insn::PSEUDO_MAP_FD, 0, 0);
            }
            Constant::MapValue(map, offset) => {
                self.refer(RelocationTarget::Map(map));
                self.wide(dst, insn::PSEUDO_MAP_VALUE, 0, offset);
            }
            Constant::Function(function) => {
                self.refer(RelocationTarget::Function(function));
                self.wide(dst, insn::PSEUDO_FUNC, 0, 0);
            }
        }
    }

    fn wide(&mut self, dst: u8, kind: u8, low: i32, high: i32) {
        self.push(insn::LOAD_WIDE, dst, kind, 0, low);
        self.push(0, 0, 0, 0, high);
    }
}

//! Writes the final instructions: registers filled in, blocks laid out, jumps resolved.

use cranelift_entity::EntityRef;
use regalloc2::{Allocation, Block, Edit, InstOrEdit, Output};

use super::allocate::{Op, Register, Selected};
use super::insn::{
    self, ALU32, ALU64, BY_REGISTER, FRAME_POINTER, JMP, LDX, MEM, MOV, STX, size_bits,
};
use super::{Code, Error, Insn, Symbol, check_stack};
use crate::{BinaryOp, Callee, Compare, Constant, Width};

/// A block's instructions, without the jumps that depend on the layout.
#[derive(Default)]
struct Piece {
    code: Code,
    /// The block's final comparison, and its instruction without the operation bits.
    branch: Option<(Compare, Insn)>,
    successors: Vec<usize>,
}

pub(super) fn emit(name: &str, selected: &Selected, allocation: &Output) -> Result<Code, Error> {
    let stack_bytes = selected.slot_bytes + 8 * allocation.num_spillslots;
    check_stack(name, stack_bytes)?;
    let mut pieces: Vec<_> =
        (0..selected.blocks.len()).map(|block| Piece::new(selected, allocation, block)).collect();
    thread_jumps(&mut pieces);
    let mut order = reachable(&pieces);
    order.sort_by_key(|&block| (selected.blocks[block].cold, block));

    let mut code = Code { stack_bytes, ..Code::default() };
    let mut starts = vec![0; pieces.len()];
    let mut jumps = Vec::new();
    for (position, &block) in order.iter().enumerate() {
        let piece = &pieces[block];
        let start = code.insns.len();
        starts[block] = start;
        code.references
            .extend(piece.code.references.iter().map(|&(at, symbol)| (start + at, symbol)));
        code.insns.extend(&piece.code.insns);

        let next = order.get(position + 1).copied();
        let mut jump = |insn, target| {
            jumps.push((code.insns.len(), target));
            code.insns.push(insn);
        };
        let mut otherwise = piece.successors.last().copied();
        if let (Some((compare, insn)), &[holds, fails]) = (piece.branch, &piece.successors[..]) {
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
fn thread_jumps(pieces: &mut [Piece]) {
    for block in (0..pieces.len()).rev() {
        for index in 0..pieces[block].successors.len() {
            // Bounded, since empty blocks can form a cycle.
            for _ in 0..pieces.len() {
                let target = &pieces[pieces[block].successors[index]];
                match target.successors[..] {
                    [next] if target.code.insns.is_empty() => {
                        pieces[block].successors[index] = next
                    }
                    _ => break,
                }
            }
        }
    }
}

fn reachable(pieces: &[Piece]) -> Vec<usize> {
    let mut seen = vec![false; pieces.len()];
    let mut pending = vec![0];
    while let Some(block) = pending.pop() {
        if !std::mem::replace(&mut seen[block], true) {
            pending.extend(&pieces[block].successors);
        }
    }
    (0..pieces.len()).filter(|&block| seen[block]).collect()
}

fn number(allocation: Allocation) -> u8 {
    allocation.as_reg().expect("every operand asks for a register").hw_enc() as u8
}

impl Piece {
    fn new(selected: &Selected, allocation: &Output, block: usize) -> Self {
        let successors =
            selected.blocks[block].successors.iter().map(|target| target.index()).collect();
        let mut piece = Self { successors, ..Self::default() };
        for step in allocation.block_insts_and_edits(selected, Block::new(block)) {
            match step {
                InstOrEdit::Edit(&Edit::Move { from, to }) => piece.copy(selected, from, to),
                InstOrEdit::Inst(inst) => {
                    piece.op(
                        selected,
                        &selected.insts[inst.index()].0,
                        allocation.inst_allocs(inst),
                    );
                }
            }
        }
        piece
    }

    fn push(&mut self, code: u8, dst: u8, src: u8, offset: i16, imm: i32) {
        self.code.insns.push(Insn::new(code, dst, src, offset, imm));
    }

    fn refer(&mut self, symbol: Symbol) {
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

    fn op(&mut self, selected: &Selected, op: &Op, operands: &[Allocation]) {
        let field = |register| match register {
            Register::Operand(index) => number(operands[index]),
            Register::Fixed(number) => number,
        };
        match *op {
            Op::Enter | Op::Jump => {}
            Op::Plain(insn, dst, src) => {
                self.push(insn.code, field(dst), field(src), insn.offset, insn.imm)
            }
            Op::Constant(constant) => self.constant(selected, number(operands[0]), constant),
            Op::Call(callee, ref constants) => {
                for &(register, constant) in constants {
                    self.constant(selected, register, constant);
                }
                match callee {
                    Callee::Helper(helper) => self.push(insn::CALL, 0, 0, 0, helper as i32),
                    Callee::Function(function) => {
                        self.refer(Symbol::Function(function));
                        self.push(insn::CALL, 0, insn::PSEUDO_CALL, 0, -1);
                    }
                }
            }
            Op::Branch(compare, imm) => {
                let lhs = number(operands[0]);
                let insn = match imm {
                    Some(imm) => Insn::new(JMP, lhs, 0, 0, imm),
                    None => Insn::new(JMP | BY_REGISTER, lhs, number(operands[1]), 0, 0),
                };
                self.branch = Some((compare, insn));
            }
            Op::Return(constant) => {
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
                self.refer(Symbol::Map(map));
                self.wide(dst, insn::PSEUDO_MAP_FD, 0, 0);
            }
            Constant::MapValue(map, offset) => {
                self.refer(Symbol::Map(map));
                self.wide(dst, insn::PSEUDO_MAP_VALUE, 0, offset);
            }
            Constant::Function(function) => {
                self.refer(Symbol::Function(function));
                self.wide(dst, insn::PSEUDO_FUNC, 0, 0);
            }
        }
    }

    fn wide(&mut self, dst: u8, kind: u8, low: i32, high: i32) {
        self.push(insn::LOAD_WIDE, dst, kind, 0, low);
        self.push(0, 0, 0, 0, high);
    }
}

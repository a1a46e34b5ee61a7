//! Chooses BPF instructions for a function in SSA form.

use cranelift_entity::{EntityRef, SecondaryMap};
use regalloc2::{Operand as Use, RegClass, VReg};

use super::allocate::{MachineOp, RegisterField, Selected, SelectedBlock, physical};
use super::insn::{self, ALU32, ALU64, ATOMIC, BY_REGISTER, LDX, MEM, MOV, ST, STX, size_bits};
use super::ssa::Joins;
use super::{Error, Insn, check_stack, flow};
use crate::{
    AtomicOp, BinaryOp, Callee, Constant, Function, Inst, MemoryOperand, Operand, Terminator,
    Value, Width,
};

const UNUSED: RegisterField = RegisterField::Fixed(0);

pub(super) fn select(function: &Function, joins: &Joins) -> Result<Selected, Error> {
    let mut selector = Selector::new(function)?;
    let predecessors = flow::predecessors(function);
    let mut numbers = SecondaryMap::new();
    for (number, &block) in function.layout.iter().enumerate() {
        numbers[block] = number;
    }
    let renumber =
        |blocks: &[_]| blocks.iter().map(|&block| regalloc2::Block::new(numbers[block])).collect();

    for &block in &function.layout {
        let data = &function.blocks[block];
        let start = selector.out.insts.len();
        selector.map_values.clear();
        if block == function.entry() {
            let params = (0..function.params.len()).map(|index| {
                Use::reg_fixed_def(virtual_register(Value::new(index)), physical(index + 1))
            });
            selector.push(MachineOp::Enter, params.collect());
        }
        for (result, inst) in &data.insts {
            selector.inst(*result, inst);
        }
        let args = joins.args[block].iter().map(|&arg| selector.register(arg)).collect();
        selector.terminator(data.terminator);
        selector.out.blocks.push(SelectedBlock {
            insts: start..selector.out.insts.len(),
            successors: renumber(data.terminator.successors()),
            predecessors: renumber(&predecessors[block]),
            params: joins.params[block].iter().copied().map(virtual_register).collect(),
            args,
            cold: data.cold,
        });
    }
    Ok(selector.out)
}

fn virtual_register(value: Value) -> VReg {
    VReg::new(value.index(), RegClass::Int)
}

fn immediate(operand: Operand) -> Option<i32> {
    i32::try_from(operand.as_int()?).ok()
}

struct Selector {
    out: Selected,
    /// For each value, the result of the last instruction that reads it, or `None` if that has no
    /// result.
    last_reader: SecondaryMap<Value, Option<Value>>,
    /// Map addresses that this block has put in a register since its last call.
    map_values: Vec<(Operand, VReg)>,
}

impl Selector {
    fn new(function: &Function) -> Result<Self, Error> {
        let mut out = Selected { registers: function.values.len(), ..Selected::default() };
        for size in function.slots.values() {
            out.slot_bytes += size.next_multiple_of(8);
            out.slot_offsets.push(-(out.slot_bytes as i32));
        }
        check_stack(&function.name, out.slot_bytes)?;

        let mut last_reader = SecondaryMap::new();
        let mut note = |operand: Operand, reader| {
            if let Some(value) = operand.as_value() {
                last_reader[value] = reader;
            }
        };
        for data in function.layout.iter().map(|&block| &function.blocks[block]) {
            for (result, inst) in &data.insts {
                inst.for_each_operand(|operand| note(operand, *result));
            }
            data.terminator.operands().iter().for_each(|&operand| note(operand, None));
        }
        Ok(Self { out, last_reader, map_values: Vec::new() })
    }

    fn push(&mut self, op: MachineOp, operands: Vec<Use>) {
        self.out.insts.push((op, operands));
    }

    fn plain(
        &mut self,
        code: u8,
        offset: i16,
        imm: i32,
        fields: [RegisterField; 2],
        operands: Vec<Use>,
    ) {
        self.push(
            MachineOp::Plain(Insn::new(code, 0, 0, offset, imm), fields[0], fields[1]),
            operands,
        );
    }

    fn temporary(&mut self) -> VReg {
        self.out.registers += 1;
        VReg::new(self.out.registers - 1, RegClass::Int)
    }

    fn register(&mut self, operand: Operand) -> VReg {
        match operand {
            Operand::Value(value) => virtual_register(value),
            Operand::Constant(constant) => {
                let register = self.temporary();
                self.push(MachineOp::Constant(constant), vec![Use::reg_def(register)]);
                register
            }
        }
    }

    fn read(&mut self, operand: Operand) -> Use {
        Use::reg_use(self.register(operand))
    }

    /// Returns the base register and offset of an access. Adds the base to `operands` if it needs a
    /// register.
    fn address(&mut self, place: MemoryOperand, operands: &mut Vec<Use>) -> (RegisterField, i16) {
        if let Operand::Constant(Constant::Slot(slot, start)) = place.base {
            let offset = i64::from(self.out.slot_offsets[slot.index()])
                + i64::from(start)
                + i64::from(place.offset);
            if let Ok(offset) = i16::try_from(offset) {
                return (RegisterField::Fixed(insn::FRAME_POINTER), offset);
            }
        }
        let known = self.map_values.iter().find(|(base, _)| *base == place.base);
        let base = known.map(|&(_, register)| register).unwrap_or_else(|| {
            let register = self.register(place.base);
            if matches!(place.base, Operand::Constant(Constant::MapValue(..))) {
                self.map_values.push((place.base, register));
            }
            register
        });
        operands.push(Use::reg_use(base));
        (RegisterField::Operand(operands.len() - 1), place.offset)
    }

    fn inst(&mut self, result: Option<Value>, inst: &Inst) {
        let out = || virtual_register(result.expect("the builder gives this instruction a result"));
        let (first, second) = (RegisterField::Operand(0), RegisterField::Operand(1));
        match *inst {
            Inst::Binary(op, lhs, rhs) => {
                // BPF overwrites the left operand, so put the operand whose last use this is on the
                // left.
                let dies = |operand: Operand| match operand {
                    Operand::Value(value) => self.last_reader[value] == result,
                    Operand::Constant(_) => immediate(operand).is_none(),
                };
                let swap = op.commutes()
                    && immediate(rhs).is_none()
                    && (immediate(lhs).is_some() || !dies(lhs) && dies(rhs));
                let (lhs, rhs) = if swap { (rhs, lhs) } else { (lhs, rhs) };
                self.binary(op, out(), lhs, rhs);
            }
            Inst::Negate(operand) => {
                let operands = vec![Use::reg_reuse_def(out(), 1), self.read(operand)];
                self.plain(insn::NEGATE, 0, 0, [first, UNUSED], operands);
            }
            Inst::Low32(operand) => {
                let operands = vec![Use::reg_def(out()), self.read(operand)];
                self.plain(ALU32 | MOV | BY_REGISTER, 0, 0, [first, second], operands);
            }
            Inst::Load(place) => {
                let mut operands = vec![Use::reg_def(out())];
                let (base, offset) = self.address(place, &mut operands);
                self.plain(LDX | MEM | size_bits(place.width), offset, 0, [first, base], operands);
            }
            Inst::Store(place, value) => self.store(place, value),
            Inst::Atomic(op, place, value) => {
                let mut operands = vec![self.read(value)];
                let imm = match op {
                    AtomicOp::Add => insn::ATOMIC_ADD,
                    AtomicOp::Or => insn::ATOMIC_OR,
                    AtomicOp::And => insn::ATOMIC_AND,
                    AtomicOp::FetchAdd | AtomicOp::Exchange => {
                        operands.push(Use::reg_reuse_def(out(), 0));
                        if op == AtomicOp::FetchAdd { insn::FETCH_ADD } else { insn::EXCHANGE }
                    }
                    AtomicOp::CompareExchange(expected) => {
                        operands.push(Use::reg_fixed_use(self.register(expected), physical(0)));
                        operands.push(Use::reg_fixed_def(out(), physical(0)));
                        insn::COMPARE_EXCHANGE
                    }
                };
                let (base, offset) = self.address(place, &mut operands);
                self.plain(
                    STX | ATOMIC | size_bits(place.width),
                    offset,
                    imm,
                    [base, first],
                    operands,
                );
            }
            Inst::Call(callee, ref args) => self.call(callee, out(), args),
            Inst::Get(_) | Inst::Set(..) | Inst::Cast(_) => {
                unreachable!("SSA construction removes `{inst}`")
            }
        }
    }

    fn binary(&mut self, op: BinaryOp, out: VReg, lhs: Operand, rhs: Operand) {
        // The verifier rejects an out-of-range shift or a division by zero as an immediate, though
        // it accepts the same values in a register.
        let imm = immediate(rhs).and_then(|imm| match op {
            BinaryOp::Shl | BinaryOp::Shr | BinaryOp::Sar => Some(imm & 63),
            BinaryOp::Div | BinaryOp::Rem if imm == 0 => None,
            _ => Some(imm),
        });
        let mut operands = vec![Use::reg_reuse_def(out, 1), self.read(lhs)];
        let (code, dst) = (ALU64 | op as u8, RegisterField::Operand(0));
        match imm {
            Some(imm) => self.plain(code, 0, imm, [dst, UNUSED], operands),
            None => {
                operands.push(self.read(rhs));
                self.plain(code | BY_REGISTER, 0, 0, [dst, RegisterField::Operand(2)], operands);
            }
        }
    }

    fn store(&mut self, place: MemoryOperand, value: Operand) {
        let imm = match place.width {
            Width::U64 => immediate(value),
            _ => value.as_int().map(|value| value as i32),
        };
        let mut operands = Vec::from_iter(imm.is_none().then(|| self.read(value)));
        let (base, offset) = self.address(place, &mut operands);
        let code = MEM | size_bits(place.width);
        match imm {
            Some(imm) => self.plain(ST | code, offset, imm, [base, UNUSED], operands),
            None => self.plain(STX | code, offset, 0, [base, RegisterField::Operand(0)], operands),
        }
    }

    fn call(&mut self, callee: Callee, out: VReg, args: &[Operand]) {
        let mut operands = vec![Use::reg_fixed_def(out, physical(0))];
        let mut constants = Vec::new();
        for (number, &arg) in (1..).zip(args) {
            match arg {
                Operand::Value(value) => {
                    operands.push(Use::reg_fixed_use(virtual_register(value), physical(number)))
                }
                Operand::Constant(constant) => constants.push((number as u8, constant)),
            }
        }
        self.push(MachineOp::Call(callee, constants), operands);
        self.map_values.clear();
    }

    fn terminator(&mut self, terminator: Terminator) {
        match terminator {
            Terminator::Jump(_) => self.push(MachineOp::Jump, Vec::new()),
            Terminator::Branch(compare, [lhs, rhs], _) => {
                let (compare, lhs, rhs) = match immediate(lhs) {
                    Some(_) => (compare.swapped(), rhs, lhs),
                    None => (compare, lhs, rhs),
                };
                let mut operands = vec![self.read(lhs)];
                operands.extend(immediate(rhs).is_none().then(|| self.read(rhs)));
                self.push(MachineOp::Branch(compare, immediate(rhs)), operands);
            }
            Terminator::Return(Operand::Constant(constant)) => {
                self.push(MachineOp::Return(Some(constant)), Vec::new())
            }
            Terminator::Return(Operand::Value(value)) => {
                self.push(
                    MachineOp::Return(None),
                    vec![Use::reg_fixed_use(virtual_register(value), physical(0))],
                );
            }
            Terminator::Open => unreachable!("validation refuses an open block"),
        }
    }
}

//! The effect of one instruction on a [`State`].

use iced_x86::{
    ConditionCode, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
};

use super::State;
use super::decode::{fixed_operand, general};
use crate::arch::x86_64::{R11, RAX, RBP, RCX, RDI, RSI, RSP};
use crate::synth::analysis::state::{Comparison, Relation, Side};
use crate::synth::analysis::value::{Element, Value};

/// A smaller displacement is a field offset, not the address of an array.
const LOWEST_ADDRESS: u64 = 0x400;

pub struct Interpreter {
    info: InstructionInfoFactory,
}

impl Default for Interpreter {
    fn default() -> Self {
        Self { info: InstructionInfoFactory::new() }
    }
}

impl Interpreter {
    pub fn step(&mut self, state: &mut State, instruction: &Instruction) {
        if instruction.flow_control() == FlowControl::ConditionalBranch {
            assume(state, instruction, Side::NotTaken);
        } else if instruction.rflags_modified() != 0 {
            state.comparison = None;
        }
        if step_precisely(state, instruction).is_none() {
            self.forget_outputs(state, instruction);
        }
        state.check_clone_result();
    }

    pub fn take_branch(&mut self, state: &mut State, branch: &Instruction) {
        assume(state, branch, Side::Taken);
        if branch.is_loop() || branch.is_loopcc() {
            self.forget_outputs(state, branch);
        }
    }

    fn forget_outputs(&mut self, state: &mut State, instruction: &Instruction) {
        use OpAccess::*;
        let writes = |access| matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite);
        let info = self.info.info(instruction);
        if info.used_memory().iter().any(|used| writes(used.access())) {
            let size = instruction.memory_size().size().max(1);
            let is_string = instruction.op0_kind() == OpKind::MemoryESRDI;
            let address = if is_string { state.get(RDI) } else { address(state, instruction) };
            state.store(address, size, Value::Unknown);
        }
        for used in info.used_registers() {
            if let Some(register) = general(used.register()).filter(|_| writes(used.access())) {
                state.assign(instruction.ip(), register, Value::Unknown);
            }
        }
    }
}

/// Applies an instruction that is modelled exactly. Returns `None`, with `state` untouched, for any
/// other.
fn step_precisely(state: &mut State, instruction: &Instruction) -> Option<()> {
    use Mnemonic::*;
    let is_wide = operand_size(instruction, 0) == 8;
    let register = |operand| general(instruction.op_register(operand));
    let increment = || i64::from(instruction.stack_pointer_increment());
    let result = match instruction.mnemonic() {
        Nop | Endbr64 | Ret | Jmp => return Some(()),
        Call => {
            state.clobber_by_call();
            return Some(());
        }
        Syscall => {
            state.system_call([RDI, RSI]);
            state.set(RCX, Value::Unknown);
            state.set(R11, Value::Unknown);
            return Some(());
        }
        Push | Pushfq => {
            let value = read(state, instruction, 0);
            state.set(RSP, state.get(RSP).plus(increment()));
            state.store(state.get(RSP), -increment() as usize, value);
            return Some(());
        }
        Popfq => {
            pop(state, 8);
            return Some(());
        }
        Pop => pop(state, increment()),
        Leave if instruction.code() == iced_x86::Code::Leaveq => {
            state.assign(instruction.ip(), RSP, state.get(RBP));
            let saved = pop(state, 8);
            state.set(RBP, saved);
            return Some(());
        }
        Cmp => {
            state.comparison = Some(match instruction.try_immediate(1) {
                Ok(constant) => Comparison::Constant(register(0)?, constant),
                Err(_) if is_wide => Comparison::Registers(register(0)?, register(1)?),
                Err(_) => return None,
            });
            return Some(());
        }
        Test if register(0)? == register(1)? => {
            state.comparison = Some(Comparison::Constant(register(0)?, 0));
            return Some(());
        }
        // Stack probes and memory barriers leave the slot as it is.
        Or | Add
            if (is_wide || register(0).is_none())
                && instruction.try_immediate(1).is_ok_and(|value| value == 0) =>
        {
            return Some(());
        }
        Cdqe if matches!(state.get(RAX), Value::Element(_) | Value::AtMost(_)) => return Some(()),
        Xchg if is_wide => {
            let (a, b) = (read(state, instruction, 0), read(state, instruction, 1));
            write(state, instruction, 0, b);
            write(state, instruction, 1, a);
            return Some(());
        }
        Mov => {
            let value = read(state, instruction, 1);
            if instruction.op1_kind() == OpKind::Memory
                && register(0).map(Value::Entry) == Some(value)
            {
                state.release_if_below_stack_pointer(address(state, instruction));
            }
            value
        }
        Movzx | Movsxd => match read(state, instruction, 1) {
            value @ (Value::AtMost(_) | Value::Element(_)) => value,
            _ => Value::Unknown,
        },
        Lea => address(state, instruction),
        Xor if register(0).is_some()
            && instruction.op0_register() == instruction.op1_register() =>
        {
            Value::Const(0)
        }
        Add if is_wide => read(state, instruction, 0).sum(read(state, instruction, 1)),
        Sub if is_wide => match read(state, instruction, 1) {
            Value::Const(value) => read(state, instruction, 0).plus((value as i64).wrapping_neg()),
            _ => Value::Unknown,
        },
        _ => return None,
    };
    write(state, instruction, 0, result);
    Some(())
}

/// Adds to `state` what is implied by a conditional branch being taken or not.
fn assume(state: &mut State, branch: &Instruction, side: Side) {
    use ConditionCode::*;
    let mut branch = *branch;
    if !branch.is_jcc_short_or_near() {
        return;
    }
    if side == Side::NotTaken {
        branch.negate_condition_code();
    }
    let relation = match branch.condition_code() {
        e => Relation::Equal,
        ne | l | s | g => Relation::Unequal,
        b => Relation::Below,
        be => Relation::AtMost,
        _ => Relation::Other,
    };
    state.assume(state.comparison, relation);
}

fn pop(state: &mut State, size: i64) -> Value {
    let top = state.get(RSP);
    let value = state.load(top);
    state.store(top, size as usize, Value::Unknown);
    state.set(RSP, top.plus(size));
    value
}

fn operand_size(instruction: &Instruction, operand: u32) -> usize {
    match instruction.op_kind(operand) {
        OpKind::Register => instruction.op_register(operand).size(),
        OpKind::Memory => instruction.memory_size().size(),
        _ => 8,
    }
}

/// Returns the values of the memory operand's base and index registers.
fn address_parts(state: &State, instruction: &Instruction) -> [Value; 2] {
    [instruction.memory_base(), instruction.memory_index()].map(|register| match register {
        iced_x86::Register::None => Value::Const(0),
        _ if register.is_gpr64() => general(register).map_or(Value::Unknown, |r| state.get(r)),
        _ => Value::Unknown,
    })
}

fn address(state: &State, instruction: &Instruction) -> Value {
    use iced_x86::Register::{FS, GS};
    if matches!(instruction.segment_prefix(), FS | GS) {
        return Value::Unknown;
    }
    if let Some(address) = fixed_operand(instruction) {
        return Value::Const(address);
    }
    let [base, index] = address_parts(state, instruction);
    let index = match (index, instruction.memory_index_scale()) {
        (Value::Const(index), scale) => Value::Const(index.wrapping_mul(scale.into())),
        (index, 1) => index,
        _ => Value::Unknown,
    };
    base.sum(index).plus(instruction.memory_displacement64() as i64)
}

fn element(state: &State, instruction: &Instruction) -> Option<Element> {
    let size = instruction.memory_size().size();
    let scale = instruction.memory_index_scale() as usize;
    general(instruction.memory_index())?;
    let (array, last_index) = match address_parts(state, instruction).map(Value::as_table) {
        [Value::Const(array), Value::AtMost(last)] if scale == size => (array, Some(last)),
        [Value::Const(array), _] if scale == size || scale == 1 => (array, None),
        [_, Value::Const(array)] if scale == 1 => (array, None),
        _ => return None,
    };
    let array = array.wrapping_add(instruction.memory_displacement64());
    (matches!(size, 4 | 8) && array >= LOWEST_ADDRESS).then_some(Element {
        array,
        size: size as u8,
        last_index,
        origin: None,
        is_signed: true,
        shift: 0,
    })
}

/// The value of an operand.
pub fn read(state: &State, instruction: &Instruction, operand: u32) -> Value {
    let size = operand_size(instruction, operand);
    match instruction.op_kind(operand) {
        OpKind::Register => match general(instruction.op_register(operand)).map(|r| state.get(r)) {
            Some(value) if size == 8 => value,
            Some(value @ Value::AtMost(_)) => value,
            Some(Value::Const(value)) if size == 4 => Value::Const(value & 0xffff_ffff),
            _ => Value::Unknown,
        },
        OpKind::Memory => match element(state, instruction) {
            Some(element) => Value::Element(element),
            None if size == 8 => state.load(address(state, instruction)),
            None => Value::Unknown,
        },
        _ => (instruction.try_immediate(operand)).map_or(Value::Unknown, Value::Const),
    }
}

fn write(state: &mut State, instruction: &Instruction, operand: u32, value: Value) {
    let size = operand_size(instruction, operand);
    if instruction.op_kind(operand) == OpKind::Memory {
        return state.store(address(state, instruction), size, value);
    }
    let part = instruction.op_register(operand);
    let Some(register) = general(part) else {
        return;
    };
    let value = match (size, value) {
        (8, _) | (4, Value::AtMost(_) | Value::Element(_)) => value,
        (4, Value::Const(value)) => Value::Const(value & 0xffff_ffff),
        // musl loads system call numbers with `xor eax, eax; mov al, N`.
        (1, Value::Const(_))
            if part == iced_x86::Register::AL && state.get(RAX) == Value::Const(0) =>
        {
            value
        }
        _ => Value::Unknown,
    };
    state.assign(instruction.ip(), register, value);
}

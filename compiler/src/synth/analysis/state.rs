//! What is known about the registers and the stack before an instruction.

use std::borrow::Cow;

use super::instruction_set::{Flow, Instruction, InstructionSet};
use super::value::{Base, Value};
use crate::rule::Register;

/// Eight bytes of the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameSlot {
    pub base: Base,
    pub offset: i32,
    pub value: Value,
}

/// Whether the code has a caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Callee,
    /// The first frame of a process, thread or coroutine.
    Outermost,
    /// After `clone`, before the result is tested: the child is outermost, the parent isn't.
    Cloned,
}

/// The comparison that last set the condition flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Constant(Register, u64),
    Registers(Register, Register),
}

/// Which way a conditional branch goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Taken,
    NotTaken,
}

/// The relation between the compared values on one side of a branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    Equal,
    Unequal,
    /// Less than, as unsigned numbers. `AtMost` is unsigned too.
    Below,
    AtMost,
    Other,
}

#[derive(Clone)]
pub struct State<S: InstructionSet> {
    registers: S::Registers,
    /// The known stack slots, oldest first. Stores through unknown pointers are assumed not to hit
    /// them.
    pub slots: Vec<FrameSlot>,
    pub role: Role,
    pub comparison: Option<Comparison>,
    /// A scratch register that this instruction, which is a call, is known to leave alone.
    pub spared: Option<Register>,
}

impl<S: InstructionSet> State<S> {
    /// Slots that hold constants only help to find jump tables, so they may use only half of the
    /// capacity.
    const MAX_SLOTS: usize = 4 * S::CALLEE_SAVED.len();
    const MAX_CONSTANT_SLOTS: usize = Self::MAX_SLOTS / 2;

    /// Returns the state at a function's entry.
    pub fn entry() -> Self {
        let mut state = Self::unknown(Role::Callee);
        for &register in S::CALLEE_SAVED {
            state.set(register, Value::Entry(register));
        }
        state.set(S::SP, Value::Stack(Base::Cfa, -S::ENTRY_HEIGHT));
        match S::LINK {
            Some(link) => state.set(link, Value::Entry(S::PC)),
            None => state.store(state.get(S::SP), 8, Value::Entry(S::PC)),
        }
        state
    }

    pub fn unknown(role: Role) -> Self {
        Self { registers: S::UNKNOWN, slots: Vec::new(), role, comparison: None, spared: None }
    }

    pub fn get(&self, register: Register) -> Value {
        let value = self.registers.as_ref().get(usize::from(register.0));
        value.copied().unwrap_or(Value::Unknown)
    }

    pub fn set(&mut self, register: Register, value: Value) {
        self.registers.as_mut()[usize::from(register.0)] = value;
        self.comparison = self.comparison.filter(|comparison| match *comparison {
            Comparison::Constant(a, _) => a != register,
            Comparison::Registers(a, b) => a != register && b != register,
        });
    }

    /// Like [`State::set`], but if the instruction at `pc` makes the stack pointer unknown, its new
    /// value becomes a new base.
    pub fn assign(&mut self, pc: u64, register: Register, value: Value) {
        let is_moved = register == S::SP && !matches!(value, Value::Stack(..));
        let moved = Value::Stack(Base::Moved(pc as u32), 0);
        self.set(register, if is_moved { moved } else { value });
    }

    /// Returns the distance from the stack pointer up to the CFA, if it is known.
    pub fn height(&self) -> Option<i32> {
        match self.get(S::SP) {
            Value::Stack(Base::Cfa, offset) => offset.checked_neg(),
            _ => None,
        }
    }

    /// Returns whether the frame pointer points at the saved frame pointer, just below the return
    /// address.
    pub fn has_frame_pointer(&self) -> bool {
        let record = self.get(S::FP);
        let is_below_return_address = match S::LINK {
            Some(_) => self.load(record.plus(8)) == Value::Entry(S::PC),
            None => record == Value::Stack(Base::Cfa, -S::ENTRY_HEIGHT - 8),
        };
        is_below_return_address && self.load(record) == Value::Entry(S::FP)
    }

    /// Returns whether a jump from here would be a valid tail call.
    pub fn is_like_entry(&self) -> bool {
        self.height() == Some(S::ENTRY_HEIGHT)
            && match S::LINK {
                Some(link) => self.get(link) == Value::Entry(S::PC),
                None => self.keeps_return_address(),
            }
    }

    /// Returns whether the return address is on the stack, where the call or the prologue put it.
    pub fn keeps_return_address(&self) -> bool {
        match S::LINK {
            Some(_) => self.has_saved(S::PC),
            None => self.load(Value::Stack(Base::Cfa, -S::ENTRY_HEIGHT)) == Value::Entry(S::PC),
        }
    }

    /// Returns whether the stack holds the caller's value of `register`.
    pub fn has_saved(&self, register: Register) -> bool {
        self.slots.iter().any(|slot| slot.value == Value::Entry(register))
    }

    /// Applies a call that only jumps to a label: it leaves a return address that nothing uses.
    pub fn call_label(&mut self) {
        match S::LINK {
            Some(link) => self.set(link, Value::Unknown),
            None => {
                self.set(S::SP, self.get(S::SP).plus(-8));
                self.store(self.get(S::SP), 8, Value::Unknown);
            }
        }
    }

    pub fn load(&self, address: Value) -> Value {
        let mut slots = self.slots.iter();
        let slot = slots.find(|slot| Value::Stack(slot.base, slot.offset) == address);
        slot.map_or(Value::Unknown, |slot| slot.value)
    }

    pub fn store(&mut self, address: Value, size: usize, value: Value) {
        let (base, offset) = match address {
            Value::Stack(base, offset) => (base, offset),
            Value::Const(_) => return,
            _ => return self.distrust_constants(),
        };
        let touched = i64::from(offset) - 7..i64::from(offset) + size as i64;
        self.slots.retain(|slot| slot.base != base || !touched.contains(&slot.offset.into()));
        let room = match value {
            Value::Entry(_) => Self::MAX_SLOTS,
            Value::Stack(Base::Cfa, _) if self.has_cfa_apart_from(base, offset) => 0,
            Value::Stack(..) | Value::Const(_) | Value::Spilled(_) => Self::MAX_CONSTANT_SLOTS,
            _ => 0,
        };
        if size == 8 && self.slots.len() < room {
            self.slots.push(FrameSlot { base, offset, value });
        }
    }

    /// Marks the constants on the stack as unreliable, because something may have written to the
    /// frame through a pointer.
    fn distrust_constants(&mut self) {
        for slot in self.slots.iter_mut() {
            if let Value::Const(value) = slot.value {
                slot.value = Value::Spilled(value);
            }
        }
    }

    /// Returns whether a realigned frame already holds a copy of the CFA somewhere else. The first
    /// copy is the prologue's, which may push it twice for alignment. Any other is a variable that
    /// a callee can change, such as a `va_list`.
    fn has_cfa_apart_from(&self, base: Base, offset: i32) -> bool {
        let mut copies = self.slots.iter().filter(|slot| {
            slot.base != Base::Cfa && matches!(slot.value, Value::Stack(Base::Cfa, _))
        });
        base != Base::Cfa
            && copies.any(|slot| slot.base != base || slot.offset.abs_diff(offset) != 8)
    }

    pub fn is_below_stack_pointer(&self, slot: &FrameSlot) -> bool {
        matches!(self.get(S::SP), Value::Stack(base, top) if base == slot.base && slot.offset < top)
    }

    /// Forgets a slot in the red zone after a register is restored from it, since a later frame may
    /// reuse the slot.
    pub fn release_if_below_stack_pointer(&mut self, address: Value) {
        let slot = self.slots.iter().find(|slot| Value::Stack(slot.base, slot.offset) == address);
        if slot.is_some_and(|slot| self.is_below_stack_pointer(slot)) {
            self.store(address, 8, Value::Unknown);
        }
    }

    /// Forgets what a callee may overwrite.
    pub fn clobber_by_call(&mut self) {
        let spared = self.spared.take();
        for register in (0..S::UNKNOWN.as_ref().len() as u8).map(Register) {
            if register != S::SP && !S::CALLEE_SAVED.contains(&register) && Some(register) != spared
            {
                self.set(register, Value::Unknown);
            }
        }
        if let Value::Stack(base, top) = self.get(S::SP) {
            self.slots.retain(|slot| slot.base != base || slot.offset >= top);
        }
        self.distrust_constants();
        self.comparison = None;
    }

    /// Returns the state that a rule for `instruction` can rely on. For a call that is less,
    /// because its rule is used while the callee runs.
    pub fn during(&self, instruction: &S::Instruction) -> Cow<'_, Self> {
        let mut state = Cow::Borrowed(self);
        if instruction.flow() == Flow::Call {
            S::enter_callee(state.to_mut());
        }
        state
    }

    /// Adds what a conditional branch implies about the operands of `comparison`.
    pub fn assume(&mut self, comparison: Option<Comparison>, relation: Relation) {
        let flags = self.comparison;
        match (comparison, relation) {
            (Some(Comparison::Constant(register, 0)), _)
                if register == S::RESULT && self.role == Role::Cloned =>
            {
                match relation {
                    Relation::Equal => *self = Self::unknown(Role::Outermost),
                    Relation::Unequal => self.role = Role::Callee,
                    _ => {}
                }
            }
            (Some(Comparison::Constant(register, limit)), Relation::Below | Relation::AtMost) => {
                let last = limit.wrapping_sub(u64::from(relation == Relation::Below));
                if let (Ok(last), Value::Unknown | Value::AtMost(_) | Value::Element(_)) =
                    (u16::try_from(last), self.get(register))
                {
                    self.set(register, Value::AtMost(last));
                }
            }
            // The end of a loop that probes the stack page by page.
            (Some(Comparison::Registers(a, b)), Relation::Equal) if a == S::SP || b == S::SP => {
                let other = if a == S::SP { b } else { a };
                if let value @ Value::Stack(Base::Cfa, _) = self.get(other) {
                    self.set(S::SP, value);
                }
            }
            _ => {}
        }
        self.comparison = flags.filter(|_| self.role != Role::Outermost);
    }

    /// Applies the effects of a system call whose first two arguments are in these registers.
    pub fn system_call(&mut self, [first, second]: [Register; 2]) {
        /// The offset of `stack` in `struct clone_args`.
        const STACK_FIELD: i64 = 40;
        let [_, clone3] = S::CLONE_SYSTEM_CALLS;
        let stack = match self.is_system_call(&[clone3]) {
            true => self.load(self.get(first).plus(STACK_FIELD)),
            false => self.get(second),
        };
        // With no new stack, `clone` is a fork: both sides keep their callers.
        let starts_thread = self.is_system_call(&S::CLONE_SYSTEM_CALLS)
            && ![Value::Const(0), self.get(S::SP)].contains(&stack)
            && self.role == Role::Callee;
        self.set(S::RESULT, Value::Unknown);
        self.distrust_constants();
        if starts_thread {
            self.role = Role::Cloned;
            self.set(S::RESULT, Value::CloneResult);
        }
    }

    /// Whether a system call from here would be one of `numbers`.
    pub fn is_system_call(&self, numbers: &[u64]) -> bool {
        matches!(self.get(S::SYSTEM_CALL_NUMBER), Value::Const(number) if numbers.contains(&number))
    }

    /// Forgets everything if the result of `clone` is overwritten before it is tested, since the
    /// parent and the child can't then be told apart.
    pub fn check_clone_result(&mut self) {
        if self.role == Role::Cloned && self.get(S::RESULT) != Value::CloneResult {
            *self = Self::unknown(Role::Callee);
        }
    }

    /// Keeps only what is also true in `other`. Returns whether the state changed.
    pub fn join(&mut self, other: &Self) -> bool {
        let before = (self.registers, self.slots.len(), self.comparison);
        for (value, other) in self.registers.as_mut().iter_mut().zip(other.registers.as_ref()) {
            *value = value.join(*other);
        }
        let mut has_weakened = false;
        self.slots.retain_mut(|slot| {
            let joined = slot.value.join(other.load(Value::Stack(slot.base, slot.offset)));
            has_weakened |= std::mem::replace(&mut slot.value, joined) != joined;
            joined != Value::Unknown
        });
        self.comparison = self.comparison.filter(|&own| Some(own) == other.comparison);
        has_weakened || before != (self.registers, self.slots.len(), self.comparison)
    }
}

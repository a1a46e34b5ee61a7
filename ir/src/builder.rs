//! Writes one function. Control flow is in `control`, operations in `int` and `pointer`.

use std::cell::{Cell, RefCell};

use cranelift_entity::EntityRef;

use super::{
    Block, BlockData, Callee, Constant, FuncId, Function, Helper, Inst, Int, IntoInt, Linkage,
    MapId, Module, Operand, Param, Ptr, PtrVar, Terminator, Type, Value, Var, Variable,
};

/// Builds a function. Each method appends IR when it is called, so ordinary Rust control flow runs
/// at build time.
pub struct Builder<'f> {
    module: &'f Module,
    pub(super) function: RefCell<Function>,
    current: Cell<Block>,
    temp_word: Cell<Option<Operand>>,
    /// While [`Self::inline`] runs, the variable that a return sets and the block that it jumps to.
    inlined: Cell<Option<(Variable, Block)>>,
}

/// An integer or a pointer.
pub trait Arg<'f> {
    fn operand(self, b: &'f Builder<'f>) -> Operand;
}

impl<'f, T: IntoInt<'f>> Arg<'f> for T {
    fn operand(self, b: &'f Builder<'f>) -> Operand {
        self.into_int(b).operand
    }
}

impl<'f> Arg<'f> for MapId {
    fn operand(self, _: &'f Builder<'f>) -> Operand {
        Operand::Constant(Constant::Map(self))
    }
}

impl<'f> Arg<'f> for FuncId {
    fn operand(self, _: &'f Builder<'f>) -> Operand {
        Operand::Constant(Constant::Function(self))
    }
}

/// A tuple of up to five [`Arg`]s.
pub trait CallArgs<'f> {
    fn operands(self, b: &'f Builder<'f>) -> Vec<Operand>;
}

macro_rules! tuple_args {
    ($($type:ident $index:tt),*) => {
        impl<'f, $($type: Arg<'f>),*> CallArgs<'f> for ($($type,)*) {
            fn operands(self, _b: &'f Builder<'f>) -> Vec<Operand> {
                vec![$(self.$index.operand(_b)),*]
            }
        }
    };
}
tuple_args!();
tuple_args!(A 0);
tuple_args!(A 0, B 1);
tuple_args!(A 0, B 1, C 2);
tuple_args!(A 0, B 1, C 2, D 3);
tuple_args!(A 0, B 1, C 2, D 3, E 4);

impl<'f> Builder<'f> {
    pub(super) fn new(module: &'f Module, function: Function) -> Self {
        let current = Cell::new(function.entry());
        let (temp_word, inlined) = Default::default();
        Self { module, current, function: RefCell::new(function), temp_word, inlined }
    }

    pub(super) fn finish(&self) -> Function {
        let mut function = self.function.replace(Function::new("", Linkage::Static, &[]));
        function.drop_dead_blocks();
        function
    }

    pub fn module(&self) -> &'f Module {
        self.module
    }

    pub fn int(&'f self, value: impl IntoInt<'f>) -> Int<'f> {
        value.into_int(self)
    }

    #[track_caller]
    pub fn param(&'f self, index: usize) -> Int<'f> {
        Int::new(self, self.param_of_type(index, Type::Int))
    }

    #[track_caller]
    pub fn ptr_param(&'f self, index: usize) -> Ptr<'f> {
        Ptr::new(self, self.param_of_type(index, Type::Ptr))
    }

    #[track_caller]
    fn param_of_type(&self, index: usize, ty: Type) -> Operand {
        let declared = self.function.borrow().params.get(index).map(|param| param.ty());
        assert_eq!(declared, Some(ty), "parameter {index}");
        Operand::Value(Value::new(index))
    }

    pub fn var(&'f self, initial: impl IntoInt<'f>) -> Var<'f> {
        let variable = self.function.borrow_mut().variables.push(Type::Int);
        let var = Var { b: self, variable };
        var.set(initial);
        var
    }

    pub fn ptr_var(&'f self, initial: Ptr<'f>) -> PtrVar<'f> {
        let variable = self.function.borrow_mut().variables.push(Type::Ptr);
        let var = PtrVar { b: self, variable };
        var.set(initial);
        var
    }

    /// Allocates `size` uninitialized bytes of stack, aligned to 8, and returns their address.
    pub fn slot(&'f self, size: usize) -> Ptr<'f> {
        let slot = self.function.borrow_mut().slots.push(size);
        Ptr::new(self, Operand::Constant(Constant::Slot(slot, 0)))
    }

    /// Returns an 8-byte temporary that the whole function shares, for a value that is used at
    /// once.
    pub fn temp_word(&'f self) -> Ptr<'f> {
        let word = self.temp_word.get().unwrap_or_else(|| self.slot(8).operand(self));
        self.temp_word.set(Some(word));
        Ptr::new(self, word)
    }

    /// Returns the address of a one-entry array's value. It needs no helper call and no null check.
    pub fn map_value(&'f self, map: MapId) -> Ptr<'f> {
        Ptr::new(self, Operand::Constant(Constant::MapValue(map, 0)))
    }

    /// Calls a helper or a function. A [`MapId`] among `args` is the map's handle, a [`FuncId`]
    /// the function's address.
    pub fn call(&'f self, callee: impl Into<Callee>, args: impl CallArgs<'f>) -> Int<'f> {
        let call = Inst::Call(callee.into(), args.operands(self));
        Int::new(self, self.define(Type::Int, call))
    }

    /// Like [`call`](Self::call), for a callee that returns a pointer.
    pub fn call_ptr(&'f self, callee: impl Into<Callee>, args: impl CallArgs<'f>) -> Ptr<'f> {
        let call = Inst::Call(callee.into(), args.operands(self));
        Ptr::new(self, self.define(Type::Ptr, call))
    }

    /// Looks up the key that `key` points to. Returns a pointer to the value, or null.
    pub fn lookup(&'f self, map: MapId, key: Ptr<'f>) -> Ptr<'f> {
        self.call_ptr(Helper::MapLookupElem, (map, key))
    }

    /// Emits a tail call. Execution continues after it only if it fails.
    pub fn tail_call(&'f self, context: Ptr<'f>, programs: MapId, index: impl IntoInt<'f>) {
        self.call(Helper::TailCall, (context, programs, index.into_int(self)));
    }

    /// Emits a `bpf_loop` whose callback is a new static function. `body` is passed the iteration
    /// number and `data`, which must point to the stack. It returns 0 to continue and 1 to stop.
    pub fn bpf_loop(
        &'f self,
        name: &str,
        turns: impl IntoInt<'f>,
        data: Ptr<'f>,
        body: impl for<'g> FnOnce(&'g Builder<'g>, Int<'g>, Ptr<'g>),
    ) -> Int<'f> {
        let turns = self.int(turns);
        // Linux 6.12 removes a callback that never runs, and then fails to find it.
        if turns.operand.as_int() == Some(0) {
            return turns;
        }
        let callback =
            self.module.function(name, Linkage::Static, &[Param::Int, Param::Ptr], |b| {
                body(b, b.param(0), b.ptr_param(1));
            });
        self.call(Helper::Loop, (turns, callback, data, 0))
    }

    /// Emits `body` in place of a call. A return in it ends only `body`, and gives the result. If
    /// `body` ends with no return, the result is 0.
    pub fn inline(&'f self, body: impl FnOnce()) -> Int<'f> {
        let (result, end) = (self.var(0), self.new_block());
        let outer = self.inlined.replace(Some((result.variable, end)));
        body();
        self.inlined.set(outer);
        self.enter(end);
        result.get()
    }

    pub fn ret(&'f self, result: impl Arg<'f>) {
        let result = result.operand(self);
        if let Some((variable, end)) = self.inlined.get() {
            self.perform(Inst::Set(variable, result));
            return self.terminate(Terminator::Jump(end));
        }
        if self.function.borrow().type_of(result) == Type::Ptr {
            self.function.borrow_mut().result = Type::Ptr;
        }
        self.terminate(Terminator::Return(result));
    }

    pub(super) fn define(&self, ty: Type, inst: Inst) -> Operand {
        let mut function = self.function.borrow_mut();
        let value = function.values.push(ty);
        function.blocks[self.current.get()].insts.push((Some(value), inst));
        Operand::Value(value)
    }

    pub(super) fn perform(&self, inst: Inst) {
        self.function.borrow_mut().blocks[self.current.get()].insts.push((None, inst));
    }

    pub(super) fn new_block(&self) -> Block {
        self.function.borrow_mut().blocks.push(BlockData::default())
    }

    /// Ends the current block. What follows is dead code until a label is placed.
    pub(super) fn terminate(&self, terminator: Terminator) {
        let ended = self.current.replace(self.new_block());
        self.function.borrow_mut().blocks[ended].terminator = terminator;
    }

    /// Falls through into `block`, and appends to it from now on.
    pub(super) fn enter(&self, block: Block) {
        let mut function = self.function.borrow_mut();
        function.blocks[self.current.replace(block)].terminator = Terminator::Jump(block);
        function.layout.push(block);
    }
}

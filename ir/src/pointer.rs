//! Pointers, and memory access through them.

use std::ops;

use super::{
    Arg, AtomicOp, BinaryOp, Builder, Compare, Cond, Constant, Field, Inst, Int, IntoInt,
    MemoryOperand, Operand, Type, Variable, Width,
};

/// An address. Adding a constant costs nothing: it goes into the offset of each access.
#[derive(Clone, Copy)]
pub struct Ptr<'f> {
    b: &'f Builder<'f>,
    base: Operand,
    offset: i64,
}

/// A mutable pointer.
#[derive(Clone, Copy)]
pub struct PtrVar<'f> {
    pub(super) b: &'f Builder<'f>,
    pub(super) variable: Variable,
}

impl<'f> PtrVar<'f> {
    pub fn get(self) -> Ptr<'f> {
        Ptr::new(self.b, self.b.define(Type::Ptr, Inst::Get(self.variable)))
    }

    pub fn set(self, value: Ptr<'f>) {
        self.b.perform(Inst::Set(self.variable, value.operand(self.b)));
    }
}

impl<'f> Arg<'f> for Ptr<'f> {
    fn operand(self, b: &'f Builder<'f>) -> Operand {
        let moved = |start: i32| i32::try_from(self.offset.checked_add(start.into())?).ok();
        let constant = match self.base {
            _ if self.offset == 0 => return self.base,
            Operand::Constant(Constant::Slot(slot, start)) => {
                moved(start).map(|offset| Constant::Slot(slot, offset))
            }
            // The kernel refuses a constant address outside the value.
            Operand::Constant(Constant::MapValue(map, start)) => moved(start)
                .filter(|&offset| (offset as u32) < b.module().maps()[map].value_size)
                .map(|offset| Constant::MapValue(map, offset)),
            _ => None,
        };
        constant.map(Operand::Constant).unwrap_or_else(|| {
            b.define(Type::Ptr, Inst::Binary(BinaryOp::Add, self.base, Operand::int(self.offset)))
        })
    }
}

impl<'f, T: IntoInt<'f>> ops::Add<T> for Ptr<'f> {
    type Output = Self;

    fn add(self, bytes: T) -> Self {
        let bytes = self.b.int(bytes).operand;
        match bytes.as_int() {
            Some(bytes) => Self { offset: self.offset.wrapping_add(bytes), ..self },
            None => {
                let near = self.within_reach();
                let sum = Inst::Binary(BinaryOp::Add, near.base, bytes);
                Self { base: self.b.define(Type::Ptr, sum), ..near }
            }
        }
    }
}

macro_rules! raw_access {
    ($($load:ident $store:ident $width:ident,)*) => {$(
        pub fn $load(self, offset: impl IntoInt<'f>) -> Int<'f> {
            (self + offset).load_width(Width::$width)
        }

        pub fn $store(self, offset: impl IntoInt<'f>, value: impl Arg<'f>) {
            (self + offset).store_width(Width::$width, value);
        }
    )*};
}

impl<'f> Ptr<'f> {
    pub(super) fn new(b: &'f Builder<'f>, base: Operand) -> Self {
        Self { b, base, offset: 0 }
    }

    pub fn builder(self) -> &'f Builder<'f> {
        self.b
    }

    pub fn is_null(self) -> Cond {
        Cond::compare(Compare::Eq, self.operand(self.b), Operand::int(0))
    }

    /// Reinterprets the pointer as an integer, as `bpf_probe_read_kernel` needs.
    pub fn address(self) -> Int<'f> {
        Int::new(self.b, self.b.define(Type::Int, Inst::Cast(self.operand(self.b))))
    }

    /// The address of a field.
    pub fn at(self, field: Field) -> Self {
        self + field.offset
    }

    /// Returns the address of an array element. `first` is element 0, such as
    /// `field!(Scratch, frames[0])`.
    pub fn element(self, first: Field, index: impl IntoInt<'f>) -> Self {
        self.at(first) + self.b.int(index) * first.size
    }

    #[track_caller]
    pub fn load(self, field: Field) -> Int<'f> {
        self.at(field).load_width(field.width())
    }

    #[track_caller]
    pub fn load_signed(self, field: Field) -> Int<'f> {
        self.load(field).sign_extend(field.width().bits())
    }

    #[track_caller]
    pub fn store(self, field: Field, value: impl Arg<'f>) {
        self.at(field).store_width(field.width(), value);
    }

    raw_access! {
        load8 store8 U8,
        load16 store16 U16,
        load32 store32 U32,
        load64 store64 U64,
    }

    pub fn load_width(self, width: Width) -> Int<'f> {
        Int::new(self.b, self.b.define(Type::Int, Inst::Load(self.place(width))))
    }

    pub fn store_width(self, width: Width, value: impl Arg<'f>) {
        let value = value.operand(self.b);
        self.b.perform(Inst::Store(self.place(width), value));
    }

    /// Clears `size` bytes. The address must be aligned to 8.
    pub fn zero(self, size: usize) {
        for (offset, width) in pieces(size) {
            (self + offset).store_width(width, 0);
        }
    }

    /// Copies `size` bytes to here. Both addresses must be aligned to 8.
    pub fn copy_from(self, source: Self, size: usize) {
        for (offset, width) in pieces(size) {
            (self + offset).store_width(width, (source + offset).load_width(width));
        }
    }

    #[track_caller]
    pub fn atomic_add(self, field: Field, value: impl IntoInt<'f>) {
        self.b.perform(self.atomic(AtomicOp::Add, field, value));
    }

    #[track_caller]
    pub fn atomic_or(self, field: Field, value: impl IntoInt<'f>) {
        self.b.perform(self.atomic(AtomicOp::Or, field, value));
    }

    #[track_caller]
    pub fn atomic_and(self, field: Field, value: impl IntoInt<'f>) {
        self.b.perform(self.atomic(AtomicOp::And, field, value));
    }

    /// Adds atomically, and returns the old value, as `exchange` and `compare_exchange` also do.
    #[track_caller]
    pub fn fetch_add(self, field: Field, value: impl IntoInt<'f>) -> Int<'f> {
        self.fetch(AtomicOp::FetchAdd, field, value)
    }

    #[track_caller]
    pub fn exchange(self, field: Field, value: impl IntoInt<'f>) -> Int<'f> {
        self.fetch(AtomicOp::Exchange, field, value)
    }

    #[track_caller]
    pub fn compare_exchange(
        self,
        field: Field,
        expected: impl IntoInt<'f>,
        new: impl IntoInt<'f>,
    ) -> Int<'f> {
        self.fetch(AtomicOp::CompareExchange(self.b.int(expected).operand), field, new)
    }

    #[track_caller]
    fn fetch(self, op: AtomicOp, field: Field, value: impl IntoInt<'f>) -> Int<'f> {
        Int::new(self.b, self.b.define(Type::Int, self.atomic(op, field, value)))
    }

    #[track_caller]
    fn atomic(self, op: AtomicOp, field: Field, value: impl IntoInt<'f>) -> Inst {
        Inst::Atomic(op, self.at(field).place(field.width()), self.b.int(value).operand)
    }

    fn place(self, width: Width) -> MemoryOperand {
        let near = self.within_reach();
        MemoryOperand { base: near.base, offset: near.offset as i16, width }
    }

    /// Returns an equal pointer whose offset fits in an instruction.
    fn within_reach(self) -> Self {
        match i16::try_from(self.offset) {
            Ok(_) => self,
            Err(_) => Self::new(self.b, self.operand(self.b)),
        }
    }
}

/// Splits `size` bytes into the widest aligned accesses.
fn pieces(size: usize) -> impl Iterator<Item = (usize, Width)> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let offset = next;
        let width = Width::ALL.into_iter().rfind(|width| offset + width.bytes() <= size)?;
        next += width.bytes();
        Some((offset, width))
    })
}

//! Integers and their operators.

use std::ops;

use super::{BinaryOp, Builder, Compare, Cond, Inst, Operand, Ptr, Type, Variable};

/// A 64-bit integer. Operators wrap; `/`, `%` and `>>` are unsigned.
#[derive(Clone, Copy)]
pub struct Int<'f> {
    b: &'f Builder<'f>,
    pub(super) operand: Operand,
}

/// A mutable integer. Using it as an [`Int`] reads its value at that point.
#[derive(Clone, Copy)]
pub struct Var<'f> {
    pub(super) b: &'f Builder<'f>,
    pub(super) variable: Variable,
}

/// An [`Int`], a [`Var`] or a Rust integer.
pub trait IntoInt<'f> {
    fn into_int(self, b: &'f Builder<'f>) -> Int<'f>;
}

impl<'f> IntoInt<'f> for Int<'f> {
    fn into_int(self, _: &'f Builder<'f>) -> Self {
        self
    }
}

impl<'f> IntoInt<'f> for Var<'f> {
    fn into_int(self, _: &'f Builder<'f>) -> Int<'f> {
        self.get()
    }
}

macro_rules! immediates {
    ($($type:ty),*) => {$(
        impl<'f> IntoInt<'f> for $type {
            fn into_int(self, b: &'f Builder<'f>) -> Int<'f> {
                Int::new(b, Operand::int(self as i64))
            }
        }
    )*};
}
immediates!(u8, u16, u32, u64, usize, i8, i16, i32, i64);

impl<'f> Var<'f> {
    pub fn get(self) -> Int<'f> {
        Int::new(self.b, self.b.define(Type::Int, Inst::Get(self.variable)))
    }

    pub fn set(self, value: impl IntoInt<'f>) {
        self.b.perform(Inst::Set(self.variable, self.b.int(value).operand));
    }
}

impl<'f> Int<'f> {
    pub(super) fn new(b: &'f Builder<'f>, operand: Operand) -> Self {
        Self { b, operand }
    }

    pub fn builder(self) -> &'f Builder<'f> {
        self.b
    }

    pub fn binary(self, op: BinaryOp, rhs: impl IntoInt<'f>) -> Self {
        use BinaryOp::{Add, Div, Mul, Or, Sar, Shl, Shr, Sub, Xor};
        let rhs = self.b.int(rhs).operand;
        match (op, self.operand.as_int(), rhs.as_int()) {
            (_, Some(lhs), Some(rhs)) => self.b.int(op.apply(lhs as u64, rhs as u64)),
            (Add | Sub | Or | Xor | Shl | Shr | Sar, _, Some(0)) | (Mul | Div, _, Some(1)) => self,
            (Mul, _, Some(factor)) if factor.count_ones() == 1 => self << factor.trailing_zeros(),
            _ => self.define(Inst::Binary(op, self.operand, rhs)),
        }
    }

    pub fn compare(self, compare: Compare, rhs: impl IntoInt<'f>) -> Cond {
        Cond::compare(compare, self.operand, self.b.int(rhs).operand)
    }

    fn define(self, inst: Inst) -> Self {
        Self::new(self.b, self.b.define(Type::Int, inst))
    }
}

macro_rules! comparisons {
    ($($(#[$doc:meta])* $name:ident $compare:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(self, rhs: impl IntoInt<'f>) -> Cond {
            self.b.int(self).compare(Compare::$compare, rhs)
        }
    )*};
}

macro_rules! operators {
    ($type:ident: $($trait:ident $method:ident $op:ident,)*) => {$(
        impl<'f, T: IntoInt<'f>> ops::$trait<T> for $type<'f> {
            type Output = Int<'f>;

            fn $method(self, rhs: T) -> Int<'f> {
                self.b.int(self).binary(BinaryOp::$op, rhs)
            }
        }
    )*};
}

macro_rules! arithmetic {
    ($type:ident) => {
        operators! { $type:
            Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem,
            BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr Shr,
        }

        impl<'f> ops::Neg for $type<'f> {
            type Output = Int<'f>;

            fn neg(self) -> Int<'f> {
                let value = self.b.int(self);
                value.define(Inst::Negate(value.operand))
            }
        }

        impl<'f> ops::Not for $type<'f> {
            type Output = Int<'f>;

            fn not(self) -> Int<'f> {
                self ^ -1
            }
        }

        impl<'f> $type<'f> {
            comparisons! {
                eq Eq, ne Ne,
                /// Unsigned, as are `le`, `gt` and `ge`.
                lt Lt, le Le, gt Gt, ge Ge,
                /// Signed, as are `sle`, `sgt` and `sge`.
                slt Slt, sle Sle, sgt Sgt, sge Sge,
                /// Whether any bit of `rhs` is set.
                any_bits AnyBits,
            }

            /// Shifts right, copying the sign.
            pub fn sar(self, bits: impl IntoInt<'f>) -> Int<'f> {
                self.b.int(self).binary(BinaryOp::Sar, bits)
            }

            /// The low 32 bits, zero-extended.
            pub fn low32(self) -> Int<'f> {
                let value = self.b.int(self);
                value.define(Inst::Low32(value.operand))
            }

            /// The low `bits` bits as a signed number.
            pub fn sign_extend(self, bits: u32) -> Int<'f> {
                (self << (64 - bits)).sar(64 - bits)
            }

            pub fn rotate_left(self, bits: u32) -> Int<'f> {
                (self << bits) | (self >> (64 - bits))
            }

            /// Reinterprets the value as a pointer. This doesn't change its type for the verifier.
            pub fn as_ptr(self) -> Ptr<'f> {
                Ptr::new(self.b, self.b.define(Type::Ptr, Inst::Cast(self.b.int(self).operand)))
            }
        }
    };
}
arithmetic!(Int);
arithmetic!(Var);

//! Fields of the `#[repr(C)]` structs that BPF and user space share.

use super::Width;

/// Where a field lies in its struct. Made by `field!`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub offset: usize,
    pub size: usize,
}

impl Field {
    pub const fn new(offset: usize, size: usize) -> Self {
        Self { offset, size }
    }

    /// Creates a field whose size is that of the type that `_project` returns.
    pub const fn of<S, F>(offset: usize, _project: fn(&S) -> &F) -> Self {
        Self::new(offset, size_of::<F>())
    }

    /// Returns the array element `count` positions after this one.
    pub const fn nth(self, count: usize) -> Self {
        Self::new(self.offset + count * self.size, self.size)
    }

    /// Returns a field of the struct that this field holds.
    pub const fn then(self, inner: Self) -> Self {
        Self::new(self.offset + inner.offset, inner.size)
    }

    #[track_caller]
    pub(super) fn width(self) -> Width {
        Width::from_bytes(self.size).expect("only a field of 1, 2, 4 or 8 bytes fits a register")
    }
}

/// `field!(Scratch, depth)`, `field!(Scratch, registers.pc)` or `field!(Scratch, frames[3])`.
#[doc(hidden)]
#[macro_export]
macro_rules! field {
    ($type:ty, $($name:ident).+) => {
        $crate::Field::of(::core::mem::offset_of!($type, $($name).+), |s: &$type| &s.$($name).+)
    };
    ($type:ty, $($name:ident).+ [$index:expr]) => {
        $crate::Field::of(::core::mem::offset_of!($type, $($name).+), |s: &$type| &s.$($name).+[0])
            .nth($index)
    };
}

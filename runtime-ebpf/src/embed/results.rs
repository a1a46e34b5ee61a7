//! What the object's functions return.

/// A result holds the number of frames below this bit, and the stack's status above it.
pub const STATUS_SHIFT: u32 = 32;
/// The status that is reported along with an error.
pub const FAILED: u8 = u8::MAX;

macro_rules! errnos {
    ($($name:ident = $number:literal, $text:literal;)*) => {
        /// Each case's number is an `errno`, and a function returns it negated.
        #[derive(Clone, Copy, Debug)]
        #[allow(clippy::upper_case_acronyms)]
        pub enum Errno {
            $($name = $number,)*
        }

        impl Errno {
            pub const EXPLAINED: &[(Self, &str)] = &[$((Self::$name, $text)),*];

            pub fn result(self) -> i64 {
                -(self as i64)
            }
        }
    };
}

errnos! {
    ENOENT = 2, "the probe has no such argument";
    ESRCH = 3, "the probe's arguments aren't known";
    EFAULT = 14, "there are too few frames, or the argument can't be read";
    EBUSY = 16, "every slot of scratch space is in use";
    EEXIST = 17, "another stack has this id";
    EINVAL = 22, "the flags or the size are wrong";
    EVERSION = 71, "the maps are filled by another version of ehbpf: link that version's object";
    ESIZES = 90, "the sizes differ: give `ehbpf embed` and `ehbpf attach` the same options";
    ENOTATTACHED = 107, "no process fills the maps: start `ehbpf attach`, and then load the program";
}

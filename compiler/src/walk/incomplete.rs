//! Why a walk stopped before the outermost frame.

macro_rules! reasons {
    ($($(#[$doc:meta])* $name:ident = $number:literal, $token:literal;)*) => {
        /// Why a stack is not whole. BPF reports these numbers, with 0 for a whole stack.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[repr(u8)]
        #[non_exhaustive]
        pub enum Incomplete {
            $($(#[$doc])* $name = $number,)*
        }

        impl Incomplete {
            /// Every reason.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// Returns the stable name that every output uses for this reason.
            pub fn token(self) -> &'static str {
                match self {
                    $(Self::$name => $token,)*
                }
            }
        }
    };
}

reasons! {
    /// The code has no unwind information.
    NoCfi = 1, "no-cfi";
    /// The code's unwind information is malformed or past a limit.
    UnsupportedCfi = 2, "unsupported-cfi";
    /// There are more frames than were asked for.
    TooDeep = 3, "too-deep";
    /// Memory that the rule names couldn't be read.
    UnreadableStack = 4, "unreadable-stack";
    /// The pc is in no known mapping of code.
    UnknownMapping = 5, "unknown-mapping";
    /// The mapped file couldn't be read or compiled.
    BadBinary = 6, "bad-binary";
    /// The rule needs a register whose value in this frame isn't known.
    LostRegister = 7, "lost-register";
    /// The rule computed an impossible caller: its pc is 0, or its stack pointer didn't increase.
    BadFrame = 8, "bad-frame";
    /// The code is a JIT's, and neither its machine code nor a frame pointer gives its caller.
    NoFramePointer = 9, "no-frame-pointer";
    /// The file's table wasn't compiled yet.
    NotReady = 10, "not-ready";
    /// The process is not of the profiler's architecture, such as a 32-bit one.
    ForeignProcess = 11, "foreign-process";
    /// The process is outside the profiler's PID namespace.
    OtherNamespace = 12, "other-namespace";
    /// The stack had to be sent to user space, and there was no room for it.
    NoRoom = 13, "no-room";
    /// The walk left the part of the stack that was copied for user space.
    SnapshotCut = 14, "snapshot-cut";
    /// The thread was running when its stack was asked for, and no sample of it came in time.
    NoSample = 15, "no-sample";
    /// The last frame's rule gave a caller that, by the machine code, can't have called it.
    ImpossibleCaller = 16, "impossible-caller";
    /// An interpreter's own chain of frames was half made, corrupt or unreadable.
    RuntimeChain = 17, "runtime-chain";
    /// The stack is in an interpreter whose frames BPF couldn't read yet.
    RuntimeNotReady = 18, "runtime-not-ready";
}

impl Incomplete {
    /// Returns the reason with this number.
    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.iter().copied().find(|&reason| reason as u8 == number)
    }
}

impl std::fmt::Display for Incomplete {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.token())
    }
}

//! The kernel's helper functions.

use super::Type;

macro_rules! helpers {
    ($($name:ident = $number:literal ($($param:ident),*) -> $result:ident,)*) => {
        /// Each case's number is its `enum bpf_func_id`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Helper {
            $($name = $number,)*
        }

        impl Helper {
            pub const fn from_number(number: i32) -> Option<Self> {
                match number {
                    $($number => Some(Self::$name),)*
                    _ => None,
                }
            }

            /// The names of its parameters. Their types are the verifier's to check.
            pub const fn params(self) -> &'static [&'static str] {
                match self {
                    $(Self::$name => &[$(stringify!($param)),*],)*
                }
            }

            pub const fn result(self) -> Type {
                match self {
                    $(Self::$name => Type::$result,)*
                }
            }
        }
    };
}

helpers! {
    MapLookupElem = 1 (map, key) -> Ptr,
    MapUpdateElem = 2 (map, key, value, flags) -> Int,
    MapDeleteElem = 3 (map, key) -> Int,
    KtimeGetNs = 5 () -> Int,
    GetPrandomU32 = 7 () -> Int,
    GetSmpProcessorId = 8 () -> Int,
    TailCall = 12 (context, map, index) -> Int,
    GetCurrentPidTgid = 14 () -> Int,
    GetCurrentComm = 16 (buffer, size) -> Int,
    PerfEventOutput = 25 (context, map, flags, data, size) -> Int,
    GetStackid = 27 (context, map, flags) -> Int,
    GetCurrentTask = 35 () -> Int,
    CurrentTaskUnderCgroup = 37 (map, index) -> Int,
    GetStack = 67 (context, buffer, size, flags) -> Int,
    GetCurrentCgroupId = 80 () -> Int,
    ProbeReadUser = 112 (buffer, size, address) -> Int,
    ProbeReadKernel = 113 (buffer, size, address) -> Int,
    GetNsCurrentPidTgid = 120 (device, inode, buffer, size) -> Int,
    GetCurrentAncestorCgroupId = 123 (level) -> Int,
    RingbufOutput = 130 (map, data, size, flags) -> Int,
    RingbufReserve = 131 (map, size, flags) -> Ptr,
    RingbufSubmit = 132 (data, flags) -> Int,
    RingbufDiscard = 133 (data, flags) -> Int,
    RingbufQuery = 134 (map, flags) -> Int,
    TaskStorageGet = 156 (map, task, value, flags) -> Ptr,
    TaskStorageDelete = 157 (map, task) -> Int,
    GetCurrentTaskBtf = 158 () -> Ptr,
    Snprintf = 165 (buffer, size, format, arguments, arguments_size) -> Int,
    GetAttachCookie = 174 (context) -> Int,
    TaskPtRegs = 175 (task) -> Ptr,
    FindVma = 180 (task, address, callback, data, flags) -> Int,
    Loop = 181 (turns, callback, data, flags) -> Int,
}

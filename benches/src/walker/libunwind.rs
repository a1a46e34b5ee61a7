//! libunwind's local unwinder, loaded at run time so that building needs no package.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute_copy;

use anyhow::{Result, ensure};

const UNW_X86_64_RIP: c_int = 16;
const UNW_INIT_SIGNAL_FRAME: c_int = 1;

type Cursor = [u64; 127];

pub struct Libunwind {
    init: unsafe extern "C" fn(*mut Cursor, *const libc::ucontext_t, c_int) -> c_int,
    step: unsafe extern "C" fn(*mut Cursor) -> c_int,
    get_register: unsafe extern "C" fn(*mut Cursor, c_int, *mut u64) -> c_int,
    backtrace: unsafe extern "C" fn(*mut u64, c_int) -> c_int,
}

/// # Safety
/// `F` must be the type of a pointer to the function `name`.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Result<F> {
    // SAFETY: the handle is open, and the name is a C string.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    ensure!(!address.is_null(), "libunwind has no {name:?}");
    // SAFETY: the caller guarantees that `F` is this function's type.
    Ok(unsafe { transmute_copy(&address) })
}

impl Libunwind {
    pub fn load() -> Result<Self> {
        // SAFETY: the name is a C string, and the library is never closed.
        let library = unsafe { libc::dlopen(c"libunwind.so.8".as_ptr(), libc::RTLD_NOW) };
        ensure!(!library.is_null(), "libunwind.so.8 is missing: install libunwind8");
        // SAFETY: the fields have the types that libunwind.h gives these functions.
        unsafe {
            Ok(Self {
                init: function(library, c"_ULx86_64_init_local2")?,
                step: function(library, c"_ULx86_64_step")?,
                get_register: function(library, c"_ULx86_64_get_reg")?,
                backtrace: function(library, c"unw_backtrace")?,
            })
        }
    }

    /// Unwinds with `unw_step` from where a signal interrupted this thread. Returns the number of
    /// frames.
    pub fn step_through(&self, context: &libc::ucontext_t, frames: &mut [u64]) -> usize {
        let mut cursor = [0; 127];
        // SAFETY: the cursor has libunwind's size, and the context is that of the running handler.
        unsafe {
            (self.init)(&mut cursor, context, UNW_INIT_SIGNAL_FRAME);
            for (index, frame) in frames.iter_mut().enumerate() {
                (self.get_register)(&mut cursor, UNW_X86_64_RIP, frame);
                if (self.step)(&mut cursor) <= 0 {
                    return index + 1;
                }
            }
        }
        frames.len()
    }

    /// Unwinds with `unw_backtrace`, libunwind's fast path, which starts at its own caller.
    pub fn backtrace(&self, frames: &mut [u64]) -> usize {
        // SAFETY: it writes no more words than it is told to.
        unsafe { (self.backtrace)(frames.as_mut_ptr(), frames.len() as c_int) as usize }
    }
}

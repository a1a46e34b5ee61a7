//! Turns errors and panics into status codes, and keeps their messages.

use std::cell::RefCell;
use std::ffi::{c_char, CString};
use std::panic::{catch_unwind, AssertUnwindSafe};

use ehbpf_symbolize::{Error, ErrorKind};

use crate::records::c_string;

/// The result of a call. `ehbpf_sym_last_error` has the message. More codes may be added.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok = 0,
    /// A null pointer, a bad descriptor, or a symbolizer that is already in a call.
    InvalidArgument = 1,
    /// The file does not exist.
    NotFound = 2,
    /// A file could not be opened, read or written.
    Io = 3,
    /// The file is not an ELF executable or library, or its headers are corrupt.
    Malformed = 4,
    /// A visitor returned false.
    Stopped = 5,
    /// A bug in the library. The symbolizer can only be closed.
    Internal = 6,
}

pub(crate) struct CallError(pub Status, pub String);

impl CallError {
    pub fn invalid(message: &str) -> Self {
        Self(Status::InvalidArgument, message.to_owned())
    }
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::NotFound => Status::NotFound,
            ErrorKind::Malformed => Status::Malformed,
            _ => Status::Io,
        };
        Self(status, error.to_string())
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Returns the message of this thread's last failed call. It is never null, and is valid until the
/// next call on this thread fails.
#[no_mangle]
pub extern "C" fn ehbpf_sym_last_error() -> *const c_char {
    let message = LAST_ERROR.try_with(|message| message.borrow().as_ptr());
    message.unwrap_or_else(|_| <&std::ffi::CStr>::default().as_ptr())
}

/// Runs the body of an API function, so that no panic reaches C.
pub(crate) fn catch_errors(body: impl FnOnce() -> Result<(), CallError>) -> Status {
    let CallError(status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return Status::Ok,
        Ok(Err(failure)) => failure,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied());
            CallError(Status::Internal, format!("internal error: {}", text.unwrap_or("a panic")))
        }
    };
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&message)));
    status
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(catch_errors(|| panic!("boom")), Status::Internal);
        LAST_ERROR.with_borrow(|message| assert_eq!(message.to_bytes(), b"internal error: boom"));
    }
}

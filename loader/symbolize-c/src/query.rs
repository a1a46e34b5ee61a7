//! The functions that query an open symbolizer.

use std::ffi::{c_char, c_int, c_void};
use std::fs::File;

use ehbpf_symbolize::Records;

use crate::arguments::{duplicate, store};
use crate::open::{lock, Symbolizer};
use crate::records::{c_string, Arena, Frame, Range};
use crate::status::{catch_errors, CallError, Status};

/// A callback that receives one range, which is valid until the callback returns. It returns true
/// to go on, or false to stop.
pub type RangeVisitor =
    Option<unsafe extern "C" fn(context: *mut c_void, range: *const Range) -> bool>;

/// A callback that receives a return address minus one, and the frames there, innermost first. They
/// are valid until the callback returns. It returns true to go on, or false to stop.
pub type ReturnPadVisitor = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        address: u64,
        frames: *const Frame,
        count: usize,
    ) -> bool,
>;

/// Looks up the frames at an ELF address, innermost first. `count` is set to 0 if no function is
/// known there. The frames are valid until the next look-up with this symbolizer.
///
/// # Safety
/// Each pointer is null or valid.
#[no_mangle]
pub unsafe extern "C" fn ehbpf_sym_lookup(
    symbolizer: *mut Symbolizer,
    address: u64,
    frames: *mut *const Frame,
    count: *mut usize,
) -> Status {
    // SAFETY: the caller guarantees that the pointers are null or valid.
    catch_errors(|| unsafe {
        store(count, 0)?;
        let state = &mut *lock(symbolizer)?;
        let found = state.arena.frames(&state.symbolizer.lookup(address));
        store(frames, found.as_ptr())?;
        store(count, found.len())
    })
}

/// Visits every range. The ranges of a function come together, in depth-first pre-order.
///
/// # Safety
/// `symbolizer` is null or open. `visitor` returns normally: no `longjmp` and no exception.
#[no_mangle]
pub unsafe extern "C" fn ehbpf_sym_visit_ranges(
    symbolizer: *mut Symbolizer,
    visitor: RangeVisitor,
    context: *mut c_void,
) -> Status {
    // SAFETY: the caller guarantees that the symbolizer and the visitor are null or valid.
    catch_errors(|| unsafe {
        let (visitor, mut arena) = (required(visitor)?, Arena::default());
        let symbolizer = &mut lock(symbolizer)?.symbolizer;
        symbolizer.ranges(|range| continue_if(visitor(context, &arena.range(&range))))
    })
}

/// Visits every call instruction of a named function.
///
/// # Safety
/// `symbolizer` is null or open. `visitor` returns normally: no `longjmp` and no exception.
#[no_mangle]
pub unsafe extern "C" fn ehbpf_sym_visit_return_pads(
    symbolizer: *mut Symbolizer,
    visitor: ReturnPadVisitor,
    context: *mut c_void,
) -> Status {
    // SAFETY: the caller guarantees that the symbolizer and the visitor are null or valid.
    catch_errors(|| unsafe {
        let (visitor, mut arena) = (required(visitor)?, Arena::default());
        lock(symbolizer)?.symbolizer.return_pads(|pad| {
            let frames = arena.frames(&pad.frames);
            continue_if(visitor(context, pad.address, frames.as_ptr(), frames.len()))
        })
    })
}

/// Writes a symbfile of all ranges to `fd`. The caller still owns the descriptor.
///
/// # Safety
/// `symbolizer` is null or open.
#[no_mangle]
pub unsafe extern "C" fn ehbpf_sym_write_ranges(symbolizer: *mut Symbolizer, fd: c_int) -> Status {
    // SAFETY: the caller guarantees that the symbolizer is null or open.
    unsafe { write(symbolizer, Records::Ranges, fd) }
}

/// Writes a symbfile of all return pads to `fd`. The caller still owns the descriptor.
///
/// # Safety
/// `symbolizer` is null or open.
#[no_mangle]
pub unsafe extern "C" fn ehbpf_sym_write_return_pads(
    symbolizer: *mut Symbolizer,
    fd: c_int,
) -> Status {
    // SAFETY: the caller guarantees that the symbolizer is null or open.
    unsafe { write(symbolizer, Records::ReturnPads, fd) }
}

/// Returns the next warning, such as one about a skipped debug file, or null if there is none. The
/// string is valid until the next call of this function with this symbolizer.
///
/// # Safety
/// `symbolizer` is null or open.
#[no_mangle]
pub unsafe extern "C" fn ehbpf_sym_next_warning(symbolizer: *mut Symbolizer) -> *const c_char {
    let mut next = std::ptr::null();
    catch_errors(|| {
        // SAFETY: the caller guarantees that the symbolizer is null or open.
        let state = &mut *unsafe { lock(symbolizer)? };
        let new = state.symbolizer.take_warnings();
        state.warnings.extend(new.iter().map(|warning| c_string(&warning.to_string())));
        state.last_warning = state.warnings.pop_front();
        next = state.last_warning.as_ref().map_or(next, |text| text.as_ptr());
        Ok(())
    });
    next
}

unsafe fn write(symbolizer: *mut Symbolizer, records: Records, fd: c_int) -> Status {
    catch_errors(|| {
        // SAFETY: the caller guarantees that the symbolizer is null or open.
        let mut state = unsafe { lock(symbolizer)? };
        let written = state.symbolizer.write_symbfile(records, File::from(duplicate(fd)?));
        let failure =
            |error| CallError(Status::Io, format!("cannot write to descriptor {fd}: {error}"));
        written.map(drop).map_err(failure)
    })
}

fn required<T>(visitor: Option<T>) -> Result<T, CallError> {
    visitor.ok_or_else(|| CallError::invalid("the visitor is null"))
}

fn continue_if(wanted: bool) -> Result<(), CallError> {
    let stopped = || CallError(Status::Stopped, "the visitor stopped".into());
    wanted.then_some(()).ok_or_else(stopped)
}

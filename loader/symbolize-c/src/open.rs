//! Opening and closing a symbolizer.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, CString};
use std::fs::File;
use std::io::ErrorKind;
use std::mem::offset_of;
use std::sync::{Mutex, MutexGuard, TryLockError};

use ehbpf_symbolize::{Binary, Debuginfod, Root};

use crate::arguments::{duplicate, store, to_path};
use crate::records::Arena;
use crate::status::{catch_errors, CallError, Status};

/// The largest `Options::size` that is accepted. A larger one is taken for a mistake, and not for a
/// later version.
const MAX_OPTIONS_BYTES: usize = 4096;

/// The options for opening a symbolizer. Set `size`, and leave the other fields zero for their
/// defaults. A null pointer in place of the options also gives the defaults.
#[repr(C)]
pub struct Options {
    /// Must be `sizeof(EhbpfSymOptions)`. It lets later versions add fields.
    pub size: usize,
    /// A directory that the binary's path and links are resolved in as if it were `/`, or null.
    pub root: *const c_char,
    /// A pointer to a descriptor of the root directory, which is used in place of `root`, or null.
    pub root_fd: *const c_int,
    /// More directories to search for debug files.
    pub debug_dirs: *const *const c_char,
    pub debug_dir_count: usize,
    /// Give only the outermost frame, with no file or line, which seldom needs DWARF.
    pub no_inlines: bool,
    /// Download missing debug files from the servers in `DEBUGINFOD_URLS`.
    pub debuginfod: bool,
    /// Must be zero. Later versions will use these bytes for new fields.
    pub reserved: [u8; 6],
}

/// Names the addresses of one binary. Any thread may use it, but only one at a time.
pub struct Symbolizer(Mutex<OpenSymbolizer>);

pub(crate) struct OpenSymbolizer {
    pub symbolizer: ehbpf_symbolize::Symbolizer,
    pub arena: Arena,
    pub warnings: VecDeque<CString>,
    pub last_warning: Option<CString>,
}

/// Opens the binary at `path`, which is inside the root if `options` gives one.
///
/// # Safety
/// Each pointer is null or valid, and strings end with a NUL.
#[no_mangle]
pub unsafe extern "C" fn ehbpf_sym_open(
    path: *const c_char,
    options: *const Options,
    symbolizer: *mut *mut Symbolizer,
) -> Status {
    // SAFETY: the caller guarantees that the pointers are null or valid.
    unsafe {
        create(options, symbolizer, |root| match root {
            Some(root) => Ok(Binary::open_in(root, to_path(path)?)?),
            None => Ok(Binary::open(to_path(path)?)?),
        })
    }
}

/// Opens the binary that `fd` refers to. The caller still owns the descriptor, and its offset is
/// not changed. `path` is where the file is or was, and is used to find debug files beside it; it
/// may be null.
///
/// # Safety
/// Each pointer is null or valid, and strings end with a NUL.
#[no_mangle]
pub unsafe extern "C" fn ehbpf_sym_open_fd(
    fd: c_int,
    path: *const c_char,
    options: *const Options,
    symbolizer: *mut *mut Symbolizer,
) -> Status {
    // SAFETY: the caller guarantees that the pointers are null or valid.
    unsafe {
        create(options, symbolizer, |root| {
            let path = to_path(path).unwrap_or_else(|_| format!("/dev/fd/{fd}").into());
            let binary = Binary::from_file(File::from(duplicate(fd)?), path)?;
            Ok(binary.in_root(root.unwrap_or(&Root::host())))
        })
    }
}

/// Frees a symbolizer and all that it has returned. Null is ignored.
///
/// # Safety
/// `symbolizer` is null, or is open and in no other call.
#[no_mangle]
pub unsafe extern "C" fn ehbpf_sym_close(symbolizer: *mut Symbolizer) {
    catch_errors(|| {
        // SAFETY: the pointer came from `Box::into_raw` in `create`, and the caller gives it up.
        drop((!symbolizer.is_null()).then(|| unsafe { Box::from_raw(symbolizer) }));
        Ok(())
    });
}

unsafe fn create(
    options: *const Options,
    out: *mut *mut Symbolizer,
    open: impl FnOnce(Option<&Root>) -> Result<Binary, CallError>,
) -> Status {
    catch_errors(|| {
        // SAFETY: the caller guarantees that `out` is null or valid.
        unsafe { store(out, std::ptr::null_mut())? };
        // SAFETY: the caller guarantees that `options` is null or valid.
        let (root, options) = unsafe { read_options(options)? };
        let state = OpenSymbolizer {
            symbolizer: ehbpf_symbolize::Symbolizer::new(open(root.as_ref())?, &options),
            arena: Arena::default(),
            warnings: VecDeque::new(),
            last_warning: None,
        };
        // SAFETY: the caller guarantees that `out` is null or valid.
        unsafe { store(out, Box::into_raw(Box::new(Symbolizer(state.into())))) }
    })
}

unsafe fn read_options(
    given: *const Options,
) -> Result<(Option<Root>, ehbpf_symbolize::Options), CallError> {
    let mut options = ehbpf_symbolize::Options::default();
    if given.is_null() {
        return Ok((None, options));
    }
    // SAFETY: every version of the structure starts with its size.
    let size = unsafe { given.cast::<usize>().read() };
    if !(size_of::<Options>()..=MAX_OPTIONS_BYTES).contains(&size) {
        return Err(CallError::invalid("options.size is not sizeof(EhbpfSymOptions)"));
    }
    // SAFETY: the caller guarantees the size, and no version of the structure has padding.
    let bytes = unsafe { std::slice::from_raw_parts(given.cast::<u8>(), size) };
    if bytes[offset_of!(Options, reserved)..].iter().any(|&byte| byte != 0) {
        return Err(CallError::invalid("an option is set that this version doesn't have"));
    }
    // SAFETY: the structure is large enough, and the caller guarantees that its pointers are valid.
    unsafe {
        let given = &*given;
        options.inlines = !given.no_inlines;
        options.debuginfod = given.debuginfod.then(Debuginfod::from_env).flatten();
        if given.debug_dirs.is_null() && given.debug_dir_count > 0 {
            return Err(CallError::invalid("options.debug_dirs is null"));
        }
        for index in 0..given.debug_dir_count {
            options.debug_dirs.push(to_path(*given.debug_dirs.add(index))?);
        }
        let root = match (given.root_fd.as_ref(), to_path(given.root)) {
            (Some(&fd), _) => Some(duplicate(fd)?.into()),
            (None, Ok(path)) => Some(Root::open(&path).map_err(|error| {
                let is_missing = error.kind() == ErrorKind::NotFound;
                let status = if is_missing { Status::NotFound } else { Status::Io };
                CallError(status, format!("{}: {error}", path.display()))
            })?),
            (None, Err(_)) => None,
        };
        Ok((root, options))
    }
}

/// Locks the symbolizer for one call. Fails if it is null, in another call, or broken by an earlier
/// panic.
pub(crate) unsafe fn lock<'a>(
    symbolizer: *mut Symbolizer,
) -> Result<MutexGuard<'a, OpenSymbolizer>, CallError> {
    // SAFETY: the caller guarantees that the symbolizer is null or open.
    let symbolizer = unsafe { symbolizer.as_ref() };
    match symbolizer.map(|symbolizer| symbolizer.0.try_lock()) {
        Some(Ok(state)) => Ok(state),
        Some(Err(TryLockError::WouldBlock)) => {
            Err(CallError::invalid("the symbolizer is in another call"))
        }
        Some(Err(TryLockError::Poisoned(_))) => {
            Err(CallError(Status::Internal, "an earlier call had an internal error".into()))
        }
        None => Err(CallError::invalid("the symbolizer is null")),
    }
}

//! The outcomes of opening a mapping's file, as the agent's metrics name them.

use std::io;

pub const OPENED: &str = "opened";
/// The file is not an ELF file for this machine, so it is treated as JIT code.
pub const NOT_ELF: &str = "not-elf";
/// The file was deleted or replaced, or disappeared with its process's root directory.
const GONE: &str = "gone";
const DENIED: &str = "denied";
const NO_DESCRIPTORS: &str = "no-descriptors";
const OTHER: &str = "other";

pub const NOT_OPENED: [&str; 5] = [NOT_ELF, GONE, DENIED, NO_DESCRIPTORS, OTHER];

pub fn of_failure(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        None | Some(libc::ENOENT | libc::ESRCH) => GONE,
        Some(libc::EACCES | libc::EPERM) => DENIED,
        Some(libc::EMFILE | libc::ENFILE) => NO_DESCRIPTORS,
        Some(_) => OTHER,
    }
}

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
        // A refusal that has been given its remedy has no error number any more.
        _ if error.kind() == io::ErrorKind::PermissionDenied => DENIED,
        None | Some(libc::ENOENT | libc::ESRCH) => GONE,
        Some(libc::EMFILE | libc::ENFILE) => NO_DESCRIPTORS,
        Some(_) => OTHER,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_denied_with_or_without_its_error_number() {
        let reworded = io::Error::new(io::ErrorKind::PermissionDenied, "run as root");
        for error in [reworded, io::Error::from_raw_os_error(libc::EPERM)] {
            assert_eq!(of_failure(&error), DENIED);
        }
        assert_eq!(of_failure(&io::Error::other("deleted")), GONE);
    }
}

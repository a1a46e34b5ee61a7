//! Finds the files that a thread's call of `execve`, or of a similar function, is about to run.
//!
//! The path is resolved as the kernel most likely will resolve it. A wrong guess only makes the
//! probes late.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ehbpf_compiler::elf::Headers;
use ehbpf_fs::{Root, descriptor_path};
use ehbpf_runtime::layout::Action;

use crate::binary::libraries::{Needs, script_interpreter};
use crate::process::open::root_of;
use crate::process::{RuntimeAddress, procfs};

/// The kernel follows up to four scripts to a program, and then loads that program's dynamic
/// loader.
const MAX_FILES: usize = 6;

/// Returns the program and its dynamic loader, each with its path. `arguments` holds the call's
/// first two arguments.
pub fn about_to_run(tid: u32, action: Action, arguments: [u64; 2]) -> Vec<(File, PathBuf)> {
    let [first, second] = arguments;
    let mut next = match action {
        Action::Exec => path_at(tid, first, u64::MAX).and_then(|path| open(tid, "cwd", &path)),
        Action::GoExec => path_at(tid, first, second).and_then(|path| open(tid, "cwd", &path)),
        Action::ExecAt => path_at(tid, second, u64::MAX).and_then(|path| match first as i32 {
            libc::AT_FDCWD => open(tid, "cwd", &path),
            descriptor => open(tid, &format!("fd/{descriptor}"), &path),
        }),
        Action::ExecDescriptor => open(tid, &format!("fd/{}", first as i32), Path::new("")),
        _ => None,
    };
    let mut files = Vec::new();
    for _ in 0..MAX_FILES {
        let is_runnable = |(file, _): &(File, PathBuf)| {
            file.metadata().is_ok_and(|file| file.permissions().mode() & 0o111 != 0)
        };
        let Some((file, path)) = next.filter(is_runnable) else { break };
        let script = script_interpreter(&file);
        let interpreter = script.clone().or_else(|| dynamic_loader(&file));
        next = interpreter.and_then(|path| open(tid, "cwd", &path));
        files.extend(script.is_none().then_some((file, path)));
    }
    files
}

/// Reads a path from the thread's memory. It ends at a zero byte or after `length` bytes.
fn path_at(tid: u32, address: u64, length: u64) -> Option<PathBuf> {
    let mut bytes = vec![0; length.min(libc::PATH_MAX as u64) as usize];
    let read =
        procfs::Memory::open(tid).ok()?.read_some(RuntimeAddress(address), &mut bytes).ok()?;
    bytes.truncate(read);
    bytes.push(0);
    Some(OsStr::from_bytes(CStr::from_bytes_until_nul(&bytes).ok()?.to_bytes()).into())
}

/// Opens `path` as thread `tid` would. `base` is the entry of its `/proc` directory, such as `cwd`,
/// at which a relative path starts.
fn open(tid: u32, base: &str, path: &Path) -> Option<(File, PathBuf)> {
    let (root, own) = (root_of(tid), PathBuf::from(format!("/proc/{tid}")));
    let descriptor = |prefix| path.strip_prefix(prefix).ok()?.to_str()?.parse::<u32>().ok();
    let file = if let Some(number) = descriptor("/proc/self/fd").or_else(|| descriptor("/dev/fd")) {
        Root::host().open_file(own.join(format!("fd/{number}")))
    } else if path == Path::new("/proc/self/exe") {
        Root::host().open_file(own.join("exe"))
    } else if path.as_os_str().is_empty() {
        Root::host().open_file(own.join(base))
    } else if path.is_absolute() {
        root.open_file(path)
    } else if root.is_host() {
        Root::host().open_file(own.join(base).join(path))
    } else {
        let [top, start] = ["root", base].map(|link| std::fs::read_link(own.join(link)).ok());
        root.open_file(start?.strip_prefix(top?).ok()?.join(path))
    };
    let file = file.ok()?;
    let real = std::fs::read_link(descriptor_path(&file)).unwrap_or_else(|_| path.to_owned());
    Some((file, real))
}

pub fn dynamic_loader(file: &File) -> Option<PathBuf> {
    Headers::read(file).ok()?.interpreter?;
    Needs::read(file.try_clone().ok()?)?.names.into_iter().next().map(PathBuf::from)
}

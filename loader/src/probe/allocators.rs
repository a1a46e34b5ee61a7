//! The points that see each block of memory come and go.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, ensure};
use ehbpf_compiler::Arch;
use ehbpf_runtime::layout::Role;

use super::functions::Functions;
use super::machine::{Language, function_arguments};
use super::{Arguments, Kind, Places, Point, Site};
use crate::messages::warn;

/// Other functions that allocate, such as `operator new` and `reallocarray`, call these. Only an
/// allocator that replaces the C library's has the C++ ones in the file that has `malloc`.
const FUNCTIONS: [(Role, &[&str]); 6] = [
    (
        Role::Malloc,
        &[
            "malloc",
            "valloc",
            "pvalloc",
            "_Znwm",
            "_Znam",
            "_ZnwmSt11align_val_t",
            "_ZnamSt11align_val_t",
            "_ZnwmRKSt9nothrow_t",
            "_ZnamRKSt9nothrow_t",
        ],
    ),
    (Role::Calloc, &["calloc"]),
    (Role::Realloc, &["realloc"]),
    (Role::Aligned, &["aligned_alloc", "memalign"]),
    (Role::PosixAligned, &["posix_memalign"]),
    (
        Role::Free,
        &[
            "free",
            "free_sized",
            "free_aligned_sized",
            "_ZdlPv",
            "_ZdaPv",
            "_ZdlPvm",
            "_ZdaPvm",
            "_ZdlPvSt11align_val_t",
            "_ZdaPvSt11align_val_t",
            "_ZdlPvmSt11align_val_t",
            "_ZdaPvmSt11align_val_t",
        ],
    ),
];

const NO_MALLOC: &str = "--leaks found no malloc in the target: if it is static and stripped, give its symbols with --debug-dir";

/// One point for each role, over the C library and each of the target's files that has a `malloc`.
pub fn allocators(places: &Places) -> Result<Vec<(Point, Role)>> {
    let point = |kind, role| -> Result<(Point, Role)> {
        let spec = Arguments::All.select(&function_arguments(Arch::HOST, kind, Language::C)?)?;
        Ok((Point { probe: 0, kind, sites: Vec::new(), spec }, role))
    };
    let mut returns = point(Kind::Return, Role::Return)?;
    let calls = FUNCTIONS.iter().map(|&(role, _)| point(Kind::Entry, role));
    let mut calls = calls.collect::<Result<Vec<_>>>()?;

    let ((files, used), mut has_own) = (places.used_and_libc(), false);
    for (index, file) in files.into_iter().enumerate() {
        let file = Arc::new(file);
        let mut functions = Functions::read(&file, &places.options);
        // The dynamic loader has a `malloc` of its own, for before there is a C library.
        let is_allocator = ["malloc", "free", "realloc"].iter().all(|name| functions.has(name))
            && !file
                .path
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-linux"));
        if !is_allocator || file.arch != Arch::HOST || file.binary.is_go() {
            continue;
        }
        has_own |= index < used;
        // A static C++ library's `new` calls `malloc`, and its exception can't pass a uretprobe.
        let has_cxx_library = functions.has("__cxa_throw");
        let mut seen = BTreeSet::new();
        for ((role, names), (point, _)) in FUNCTIONS.iter().zip(&mut calls) {
            for name in *names {
                if !functions.has(name) || (has_cxx_library && name.starts_with("_Zn")) {
                    continue;
                }
                for address in functions.find(name)? {
                    let offset = file.offset(address)?;
                    if seen.insert(offset) {
                        let site =
                            Site::Instruction { file: file.clone(), offset, semaphore: None };
                        returns.0.sites.extend((*role != Role::Free).then(|| site.clone()));
                        point.sites.push(site);
                    }
                }
            }
        }
    }
    ensure!(!returns.0.sites.is_empty(), NO_MALLOC);
    if used > 0 && !has_own {
        warn(format_args!("{NO_MALLOC}; only its children's use of the C library is seen"));
    }
    calls.push(returns);
    calls.retain(|(point, _)| !point.sites.is_empty());
    Ok(calls)
}

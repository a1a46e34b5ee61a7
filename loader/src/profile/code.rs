//! Where code lives: modules, the locations in them, and the names of those.

use std::path::PathBuf;

use super::{ModuleId, TextId};

/// No real file's name is longer, and the name is copied for each address that has no symbol.
const MAX_FILE_NAME: usize = 255;

/// Something that holds code.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Module {
    pub kind: ModuleKind,
    /// A file's path as its process saw it; for the other kinds, a name in brackets.
    pub path: PathBuf,
    /// Empty if there is none.
    pub build_id: Vec<u8>,
    /// Tools that read pprof need it to find an address in the file.
    pub code: Option<Segment>,
}

/// The part of an ELF file that is mapped as code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Segment {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ModuleKind {
    /// Addresses are the ELF file's own.
    File,
    /// Addresses are the ELF image's own.
    Vdso,
    /// Addresses are offsets from `_text`, or 0 for code outside the kernel's image.
    Kernel,
    /// Addresses are those of the process.
    Jit { pid: u32 },
    /// Code whose addresses we can't look up: that of another tool's profile, or of a file that
    /// another with the same build ID has overwritten.
    Foreign,
}

impl Module {
    pub fn file(path: impl Into<PathBuf>, build_id: &[u8]) -> Self {
        Self::new(ModuleKind::File, path, build_id)
    }

    pub fn vdso(build_id: &[u8]) -> Self {
        Self::new(ModuleKind::Vdso, "[vdso]", build_id)
    }

    pub fn kernel(build_id: &[u8]) -> Self {
        Self::new(ModuleKind::Kernel, "[kernel.kallsyms]", build_id)
    }

    pub fn jit(pid: u32) -> Self {
        Self::new(ModuleKind::Jit { pid }, "[jit]", &[])
    }

    pub fn new(kind: ModuleKind, path: impl Into<PathBuf>, build_id: &[u8]) -> Self {
        Self { kind, path: path.into(), build_id: build_id.to_vec(), code: None }
    }

    /// The name that people know it by: `libc.so.6`, `vdso`.
    pub fn short_name(&self) -> String {
        if self.kind == ModuleKind::Kernel {
            return "kernel".to_owned();
        }
        let name = self.path.file_name().unwrap_or_default();
        name.to_string_lossy().trim_matches(['[', ']']).chars().take(MAX_FILE_NAME).collect()
    }

    pub fn build_id_hex(&self) -> String {
        hex::encode(&self.build_id)
    }
}

/// An instruction in a module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    pub module: ModuleId,
    /// For a return address, the byte before it.
    pub address: u64,
}

/// What is known of the source of a location.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Names {
    /// Innermost first: all but the last are inlined. Empty if the location has no name.
    pub frames: Box<[SourceFrame]>,
    /// Where the function starts, which stands in for a missing name.
    pub function_start: Option<u64>,
}

/// A function, and the place in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SourceFrame {
    /// Demangled, with no parameter list.
    pub function: TextId,
    pub file: Option<TextId>,
    /// 0 if unknown.
    pub line: u32,
}

//! Starts to compile the binaries that a target will need, while the BPF programs are being loaded.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use ehbpf_compiler::Analysis;
use ehbpf_fs::Root;

use crate::binary::cache::ArtifactCache;
use crate::binary::{Compiler, Lease, LoadPolicy};
use crate::process::MappedFiles;
use crate::process::target::Target;

pub struct Preloader {
    /// A lease on each binary so far. The tracker drops them, so a driver that wants the binaries
    /// never to be evicted takes them first.
    pub leases: Vec<Lease>,
    pub(super) files: MappedFiles,
    pub(super) compiler: Compiler,
    pub(super) load_policy: LoadPolicy,
}

impl Preloader {
    /// Starts to compile the target's program and libraries, if the target is a command.
    pub fn new(
        target: &Target,
        load_policy: LoadPolicy,
        analysis: Analysis,
        cache: Arc<ArtifactCache>,
        debug_dirs: &[PathBuf],
    ) -> Result<Self> {
        let compiler = Compiler::new(load_policy, analysis, cache, debug_dirs)?;
        let mut preloader =
            Self { leases: Vec::new(), files: MappedFiles::default(), compiler, load_policy };
        if let Target::Command(command) = target {
            command.binaries().into_iter().for_each(|path| preloader.add_path(path));
        }
        Ok(preloader)
    }

    /// Starts to compile the file at `path`. If it can't be opened, a warning comes only if a stack
    /// is ever in it.
    pub fn add_path(&mut self, path: PathBuf) {
        if let Ok(file) = Root::host().open_file(&path) {
            self.add_file(file, path.canonicalize().unwrap_or(path), Root::host());
        }
    }

    /// Starts to compile an open file. `path` is its path inside `root`.
    pub fn add_file(&mut self, file: File, path: PathBuf, root: Root) {
        let metadata = file.metadata().ok();
        let binary = metadata.and_then(|it| self.files.binaries.add(file, &it, path, None));
        let binary = binary.inspect(|binary| binary.learn_root(|| Some(root)));
        for binary in binary.into_iter().chain([self.files.vdso()]) {
            self.compiler.request(&binary);
            self.leases.push(binary);
        }
    }
}

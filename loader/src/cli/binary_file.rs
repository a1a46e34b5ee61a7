//! A binary that is named on the command line.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use ehbpf_compiler::elf::Input;
use ehbpf_compiler::{Artifact, Error, compile_from};
use ehbpf_fs::Root;
use ehbpf_symbolize::{Binary, Options};

use super::debug_files::DebugFileArgs;
use super::warn;

/// The option that says where `.debug_frame` may be.
#[derive(clap::Args)]
pub struct DebugArgs {
    /// Also look here for debug files; may be repeated
    #[arg(long = "debug-dir", value_name = "DIR")]
    debug_dirs: Vec<PathBuf>,
}

impl DebugArgs {
    pub fn warn_of_missing_directories(&self) {
        let debug_dirs = self.debug_dirs.clone();
        DebugFileArgs { debug_dirs }.warnings().for_each(warn);
    }

    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.inlines = false;
        options.debug_dirs.clone_from(&self.debug_dirs);
        options
    }
}

pub struct BinaryFile {
    pub file: File,
    /// The binary for the symbolizer, or `None` if the file isn't ELF.
    pub binary: Option<Binary>,
    debug_file: Option<File>,
    /// Warnings about debug files that were skipped.
    pub warnings: Vec<String>,
}

impl BinaryFile {
    /// Opens a binary and finds its debug file. It refuses anything but a regular file, and never
    /// blocks on a FIFO.
    pub fn open(path: &Path, options: &Options) -> io::Result<Self> {
        Self::open_below(None, path, options)
    }

    /// Like [`Self::open`], for a `path` below `root`. That is a root file system, in which debug
    /// files are looked for first.
    pub fn open_below(root: Option<&Path>, path: &Path, options: &Options) -> io::Result<Self> {
        let file = Root::host().open_file(path)?;
        let (root, inside) = match root.and_then(|root| Some((root, path.strip_prefix(root).ok()?)))
        {
            Some((root, inside)) => (Root::open(root)?, Path::new("/").join(inside)),
            None => (Root::host(), path.to_owned()),
        };
        let binary =
            Binary::from_file(file.try_clone()?, inside).ok().map(|binary| binary.in_root(&root));
        let (debug_file, warnings) = binary
            .as_ref()
            .map(|binary| binary.debug_file_and_warnings(options))
            .unwrap_or_default();
        let named = |warning| format!("'{}': {warning}", path.display());
        Ok(Self { file, binary, debug_file, warnings: warnings.iter().map(named).collect() })
    }

    pub fn debug_file(&self) -> Option<&dyn Input> {
        self.debug_file.as_ref().map(|file| file as _)
    }

    pub fn compile_table(&self) -> Result<Artifact, Error> {
        compile_from(&self.file, self.debug_file())
    }

    /// Compiles both the table and the chunks.
    pub fn compile(&self) -> Result<Artifact, Error> {
        let mut artifact = self.compile_table()?;
        artifact.generate_chunks(&self.file)?;
        Ok(artifact)
    }
}

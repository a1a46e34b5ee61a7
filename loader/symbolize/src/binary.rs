//! An ELF file to be symbolized, with the root and the path that its debug files are found by.

use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ehbpf_fs::Root;

use ehbpf_elf::{FileOffset, abi};

use crate::byte_source::ByteSource;
use crate::debug_files::DebugFileSearch;
use crate::elf_file::ElfFile;
use crate::error::{Error, ErrorKind, WarningList};
use crate::options::Options;

/// An executable or a shared library. Opening one reads only its headers; cloning is cheap.
#[derive(Clone)]
pub struct Binary {
    pub(crate) elf: Arc<ElfFile>,
    pub(crate) root: Root,
    /// The binary's path inside `root`, beside which debug files are looked for.
    pub(crate) location: PathBuf,
}

impl Binary {
    /// Opens the binary at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let mut binary = Self::open_in(&Root::host(), path)?;
        binary.location = path.canonicalize().unwrap_or(binary.location);
        Ok(binary)
    }

    /// Opens the binary at `path` inside `root`, where its debug files are looked for first.
    pub fn open_in(root: &Root, path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let file = root.open_file(path).map_err(|e| Error::io(path, e))?;
        Ok(Self::from_file(file, path)?.in_root(root))
    }

    /// Reads an open file, leaving its offset alone. `path` is where the file is or was: it
    /// appears in messages, and debug files are looked for beside it.
    pub fn from_file(file: File, path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let source = ByteSource::from_file(file).map_err(|e| Error::io(path, e))?;
        Self::new(source, path)
    }

    /// Reads an image in memory, such as the vDSO. `name` appears in messages.
    pub fn from_bytes(bytes: impl Into<Arc<[u8]>>, name: impl AsRef<Path>) -> Result<Self, Error> {
        Self::new(ByteSource::Memory(bytes.into()), name.as_ref())
    }

    fn new(source: ByteSource, path: &Path) -> Result<Self, Error> {
        let elf = ElfFile::parse(source, path)?;
        if ![abi::ET_EXEC, abi::ET_DYN].contains(&elf.header().file_type) {
            let message = "an ELF file, but not an executable or a shared library";
            return Err(Error::new(ErrorKind::Malformed, path, message));
        }
        Ok(Self { elf: elf.into(), root: Root::host(), location: path.to_owned() })
    }

    /// Declares that the binary's path is inside `root`, so that debug files are looked for there
    /// first.
    #[must_use]
    pub fn in_root(mut self, root: &Root) -> Self {
        self.root = root.clone();
        self
    }

    /// The path that the binary was opened with.
    pub fn path(&self) -> &Path {
        &self.elf.path
    }

    /// The GNU build ID.
    pub fn build_id(&self) -> Option<&[u8]> {
        self.elf.build_id.as_deref()
    }

    /// The separate debug file of this binary, if one that matches is found.
    pub fn debug_file(&self, options: &Options) -> Option<File> {
        self.debug_file_and_warnings(options).0
    }

    /// Like [`Self::debug_file`], and also returns a warning for each candidate that was rejected.
    #[doc(hidden)]
    pub fn debug_file_and_warnings(&self, options: &Options) -> (Option<File>, Vec<Error>) {
        let search = DebugFileSearch::new(self, options);
        let warnings = &mut WarningList::default();
        let found =
            search.debug_file(warnings).or_else(|| search.download(self.build_id()?, warnings));
        let file = found.and_then(|found| found.elf.input().file()?.try_clone().ok());
        (file, warnings.take())
    }

    /// Returns the file offsets of the parts that the binary's names are read from. They may
    /// overlap.
    #[doc(hidden)]
    pub fn name_sources(&self) -> Vec<std::ops::Range<u64>> {
        self.elf.name_sources()
    }

    /// The ELF address at which the byte at `file_offset` is loaded.
    pub fn address_of_offset(&self, file_offset: u64) -> Option<u64> {
        Some(self.elf.loads().address_of(FileOffset(file_offset))?.0)
    }
}

impl fmt::Debug for Binary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Binary").field(&self.path()).finish()
    }
}

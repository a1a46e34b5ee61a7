//! An ELF file to be symbolized, and where it lives.

use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::debug_files::Search;
use crate::elf::{Elf, Source};
use crate::error::{Error, ErrorKind, Warnings};
use crate::options::Options;
use crate::root::Root;

/// An executable or a shared library. Opening one reads only its headers; cloning is cheap.
#[derive(Clone)]
pub struct Binary {
    pub(crate) elf: Arc<Elf>,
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
        let source = Source::from_file(file).map_err(|e| Error::io(path, e))?;
        Self::new(source, path)
    }

    /// Reads an image in memory, such as the vDSO. `name` appears in messages.
    pub fn from_bytes(bytes: impl Into<Arc<[u8]>>, name: impl AsRef<Path>) -> Result<Self, Error> {
        Self::new(Source::from_bytes(bytes.into()), name.as_ref())
    }

    fn new(source: Source, path: &Path) -> Result<Self, Error> {
        let elf = Elf::parse(source, path)?;
        if ![object::elf::ET_EXEC, object::elf::ET_DYN].contains(&elf.file_type) {
            let message = "an ELF file, but not an executable or a shared library";
            return Err(Error::new(ErrorKind::Malformed, path, message));
        }
        Ok(Self { elf: elf.into(), root: Root::host(), location: path.to_owned() })
    }

    /// Says that the binary's path is one inside `root`.
    #[must_use]
    pub fn in_root(mut self, root: &Root) -> Self {
        self.root = root.clone();
        self
    }

    /// The path that it was opened with.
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

    /// Also says why any other file was passed over.
    #[doc(hidden)]
    pub fn debug_file_and_warnings(&self, options: &Options) -> (Option<File>, Vec<Error>) {
        let search = Search::new(self, options);
        let warnings = &mut Warnings::default();
        let found =
            search.debug_file(warnings).or_else(|| search.download(self.build_id()?, warnings));
        let file = found.and_then(|found| found.elf.source.file()?.try_clone().ok());
        (file, warnings.take())
    }

    /// The offsets of the parts of the file that its names are read from. They may overlap.
    #[doc(hidden)]
    pub fn name_sources(&self) -> Vec<std::ops::Range<u64>> {
        self.elf.name_sources()
    }

    /// The ELF address at which the byte at `file_offset` is loaded.
    pub fn address_of_offset(&self, file_offset: u64) -> Option<u64> {
        self.elf.loads().find_map(|segment| {
            let inside = file_offset.checked_sub(segment.offset)?;
            (inside < segment.file_size).then(|| segment.addresses.start.wrapping_add(inside))
        })
    }
}

impl fmt::Debug for Binary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Binary").field(&self.path()).finish()
    }
}

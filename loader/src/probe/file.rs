//! A binary in which probes are set.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use ehbpf_compiler::Arch;
use ehbpf_compiler::elf::Headers;
use ehbpf_elf::{ElfAddress, FileOffset};
use ehbpf_fs::Root;
use ehbpf_symbolize::Binary;

use super::machine::ProbeInstructionSet;

pub struct ProbedFile {
    pub file: File,
    /// The path inside `root`. It may no longer lead to the file.
    pub path: PathBuf,
    pub root: Root,
    pub(crate) binary: Binary,
    pub(super) arch: Arch,
}

impl ProbedFile {
    pub fn new(file: File, path: PathBuf, root: &Root) -> Result<Self> {
        let binary = Binary::from_file(file.try_clone()?, &path)?.in_root(root);
        let arch =
            Headers::read(&file).map_err(|error| anyhow!("{}: {error}", path.display()))?.arch;
        Ok(Self { file, path, root: root.clone(), binary, arch })
    }

    pub(super) fn instruction_set(&self) -> &'static ProbeInstructionSet {
        ProbeInstructionSet::of(self.arch)
    }

    /// Returns the file offset of an address, which is how the kernel identifies a uprobe's place.
    pub(super) fn offset(&self, address: ElfAddress) -> Result<FileOffset> {
        let offset = self.binary.offset_of_address(address.0).map(FileOffset);
        offset.with_context(|| format!("{} has no bytes at {address:#x}", self.path.display()))
    }
}

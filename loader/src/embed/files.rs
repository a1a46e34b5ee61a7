//! The object and the header, and the sizes that they fix.

use anyhow::ensure;
use ehbpf_compiler::Arch;
use ehbpf_runtime::{Config, embed};

use super::Error;

/// The sizes of the maps. They are fixed in the object, so the object and its
/// [`Unwinder`](super::Unwinder) must be given the same sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sizes {
    /// The kernel memory for all binaries' tables, up to 256 MiB. It is rounded up to a power of
    /// two.
    pub table_bytes: u64,
    /// The most frames in a stack, skipped ones included, up to 4,096.
    pub max_depth: u32,
    /// How many CPUs get scratch space of their own, up to 1,024. Any more share it.
    pub cpus: u32,
}

impl Default for Sizes {
    fn default() -> Self {
        Self { table_bytes: 32 << 20, max_depth: 512, cpus: 64 }
    }
}

impl Sizes {
    pub(crate) fn config(&self) -> anyhow::Result<Config> {
        ensure!(
            (64 << 10..=256 << 20).contains(&self.table_bytes),
            "the memory for tables must be from 64K to 256M"
        );
        ensure!((1..=4096).contains(&self.max_depth), "the depth must be from 1 to 4096");
        ensure!((1..=1024).contains(&self.cpus), "the number of CPUs must be from 1 to 1024");
        Ok(embed::config(self.table_bytes.next_power_of_two() as u32, self.max_depth, self.cpus))
    }
}

/// The files that `ehbpf embed` writes. Generating them needs no privileges, so a build script can
/// do it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Files {
    /// `ehbpf.bpf.o`, for any kernel of this architecture.
    pub object: Vec<u8>,
    /// `ehbpf.h`.
    pub header: String,
}

impl Files {
    /// Generates the files for this machine's architecture. It fails if a size is out of range.
    pub fn generate(sizes: &Sizes) -> Result<Self, Error> {
        Self::generate_for(Arch::HOST, sizes)
    }

    pub(crate) fn generate_for(arch: Arch, sizes: &Sizes) -> Result<Self, Error> {
        let config = Config { arch, ..sizes.config().map_err(Error)? };
        let library = embed::library(&config).map_err(|error| Error(error.into()))?;
        Ok(Self { header: embed::header(&config, &library), object: library.object })
    }
}

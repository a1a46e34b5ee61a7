//! What one mapping of a running process holds, opened for its names.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use anyhow::Result;
use ehbpf_symbolize::{Binary, Options, Symbolizer};

use crate::binary::Contents;
use crate::binary::open::{display_path, known_root, mapped_file};
use crate::process::region::{FileId, Region};

pub(super) struct Image {
    /// While it is held open, no other file gets its inode number.
    contents: Contents,
    /// `None` for a file that isn't ELF, such as one that a JIT keeps its code in.
    pub elf: Option<(Binary, Box<Symbolizer>)>,
}

impl Image {
    /// `region` is of a file or of the vDSO, and thread `tid` had it at `time`.
    pub fn open(tid: u32, time: u64, region: &Region, options: &Options) -> Result<Self> {
        let (contents, path) = if let Some(id) = region.file {
            let (file, metadata) = mapped_file(tid, time, region, id)?;
            (Contents::of_file(file, &metadata), display_path(region, Some(&metadata)))
        } else {
            let mut image = vec![0; (region.addresses.end - region.addresses.start) as usize];
            File::open(format!("/proc/{tid}/mem"))?
                .read_exact_at(&mut image, region.addresses.start)?;
            (Contents::Vdso(image), "[vdso]".into())
        };
        let is_elf = |file: &File| {
            let mut magic = [0; 4];
            file.read_exact_at(&mut magic, 0).is_ok() && magic == object::elf::ELFMAG
        };
        if !contents.file().is_none_or(is_elf) {
            return Ok(Self { contents, elf: None });
        }
        contents.learn_root(|| known_root(tid));
        let binary = contents.open(&path)?;
        Ok(Self { contents, elf: Some((binary.clone(), Symbolizer::new(binary, options).into())) })
    }

    /// Whether the file may have been written to. One that was only deleted can't be opened again.
    pub fn is_outdated(&self) -> bool {
        let is_deleted = || self.metadata().is_some_and(|file| file.nlink() == 0);
        !(self.contents.is_untouched() || is_deleted() && self.contents.is_intact())
    }

    /// Whether thread `tid` has this very file mapped at just the addresses of `region`. It is far
    /// quicker than a read of all mappings. `None` if there is no such mapping, or we may not look.
    pub fn is_mapped(&self, tid: u32, region: &Region) -> Option<bool> {
        let (start, end) = (region.addresses.start, region.addresses.end);
        let own = self.metadata()?;
        let mapped = fs::metadata(format!("/proc/{tid}/map_files/{start:x}-{end:x}")).ok()?;
        Some(FileId::of(&mapped) == FileId::of(&own))
    }

    fn metadata(&self) -> Option<fs::Metadata> {
        self.contents.file()?.metadata().ok()
    }
}

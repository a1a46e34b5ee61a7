//! ELF files that are mapped from inside other files, such as the uncompressed members of a zip.
//!
//! A member is copied to a file in memory, so that all other code can treat it as any binary.

use std::borrow::Cow;
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ehbpf_elf::{Elf, FileOffset, Input, PAGE_SIZES};
use foldhash::HashMap;
use rustix::fs::{MemfdFlags, memfd_create};

use super::{BinaryRegistry, FileId, FileVersion, Lease};

/// A member's header is looked for up to this far before its mapped code.
const MAX_SEARCHED_BYTES: u64 = 64 << 20;
/// A JIT may map its own file over and over, so a file is given up after this many vain searches.
const MAX_VAIN_SEARCHES: u8 = 4;
const MAX_COUNTED_FILES: usize = 4096;
/// The most memory for all the copies.
const MAX_COPIED_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub struct Members {
    /// The id and the size of each copy, by its container and its offset there.
    copies: HashMap<(FileVersion, u64), (FileId, u64)>,
    vain_searches: HashMap<FileId, u8>,
}

/// An ELF file that starts at `start` in its container.
pub struct Member {
    pub binary: Lease,
    pub start: FileOffset,
}

/// The rest of a file, from an offset on.
#[derive(Clone, Copy)]
struct Tail<'a>(&'a File, u64);

impl Input for Tail<'_> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.size()?.saturating_sub(self.1))
    }

    fn bytes_at(&self, offset: u64, len: usize) -> io::Result<Cow<'_, [u8]>> {
        self.0.bytes_at(self.1.saturating_add(offset), len)
    }
}

impl Members {
    /// Returns whether a mapping at `offset` in the file with this id may be of a member.
    pub fn is_worth_a_search(&self, id: FileId, offset: FileOffset) -> bool {
        offset.0 > 0 && self.vain_searches.get(&id).is_none_or(|&count| count < MAX_VAIN_SEARCHES)
    }

    /// Returns the member whose code a mapping of `length` bytes at `offset` in `container` holds.
    pub fn find(
        &mut self,
        binaries: &mut BinaryRegistry,
        id: FileId,
        (container, metadata): (&File, &Metadata),
        path: &Path,
        (offset, length): (FileOffset, u64),
    ) -> Option<Member> {
        let Some((start, size)) =
            search(container, offset.0.min(metadata.size()), (offset, length))
        else {
            if self.vain_searches.len() >= MAX_COUNTED_FILES {
                self.vain_searches.clear();
            }
            *self.vain_searches.entry(id).or_default() += 1;
            return None;
        };
        let key = (FileVersion::of(container, metadata), start);
        self.copies.retain(|_, (id, _)| binaries.contains(*id));
        let known = self.copies.get(&key).and_then(|&(id, _)| binaries.find(id, u64::MAX));
        let binary = known.or_else(|| {
            let mut name = path.as_os_str().to_owned();
            name.push(format!("@{start:#x}"));
            match self.copy(container, start, size) {
                Ok((copy, metadata)) => {
                    self.copies.insert(key, (FileId::of(&metadata), size));
                    binaries.add(copy, &metadata, name.into(), None)
                }
                Err(error) => Some(binaries.add_missing(id, name.into(), error.to_string())),
            }
        })?;
        Some(Member { binary, start: FileOffset(start) })
    }

    fn copy(&self, mut container: &File, start: u64, size: u64) -> io::Result<(File, Metadata)> {
        if self.copies.values().map(|&(_, size)| size).sum::<u64>() + size > MAX_COPIED_BYTES {
            let limit = MAX_COPIED_BYTES >> 20;
            let cause = format!("the binaries inside other files take more than {limit} MiB");
            return Err(io::Error::other(cause));
        }
        let mut copy = File::from(memfd_create("ehbpf-member", MemfdFlags::CLOEXEC)?);
        container.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut container.take(size), &mut copy)?;
        let metadata = copy.metadata()?;
        Ok((copy, metadata))
    }
}

/// Searches back from `last` for the nearest ELF header. Returns its offset and its file's size, if
/// the mapping holds code of that file. A member can be mapped only if it starts on a page boundary.
fn search(container: &File, last: u64, (offset, length): (FileOffset, u64)) -> Option<(u64, u64)> {
    let page = PAGE_SIZES[0];
    let pages = (last.saturating_sub(MAX_SEARCHED_BYTES) / page).max(1)..=last / page;
    let mut tails = pages.rev().map(|number| Tail(container, number * page));
    let tail = tails.find(|tail| ehbpf_elf::has_magic(tail))?;
    let elf = Elf::parse(tail).ok()?;
    let mapped = offset.0 - tail.1..(offset.0 - tail.1).saturating_add(length);
    let mut code = elf.loads().iter().filter(|it| it.executable).map(|it| it.offsets());
    code.any(|it| it.start < mapped.end && mapped.start < it.end).then(|| (tail.1, elf.extent()))
}

//! An open file or a buffer that is shared between its readers, and read by offset.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use ehbpf_elf::Input;
use ehbpf_elf::limits::MAX_READ_BYTES;

/// A window on a section, or on another part of a [`ByteSource`].
pub(crate) type SectionData = ehbpf_elf::LazyBytes<ByteSource>;
/// Bytes in the form that gimli parses.
pub(crate) type Slice<'a> = gimli::EndianSlice<'a, gimli::RunTimeEndian>;

/// The bytes of a file. Cloning is cheap.
///
/// No read moves the offset of the file's descriptor, which the caller may share.
#[derive(Clone)]
pub(crate) enum ByteSource {
    /// A regular file, and the size that it had when it was opened.
    File(Arc<File>, u64),
    Memory(Arc<[u8]>),
}

impl ByteSource {
    /// Fails unless `file` is a regular file.
    pub fn from_file(file: File) -> io::Result<Self> {
        let size = ehbpf_fs::regular_file_size(&file)?;
        Ok(Self::File(file.into(), size))
    }

    pub fn len(&self) -> u64 {
        match self {
            Self::File(_, size) => *size,
            Self::Memory(bytes) => bytes.len() as u64,
        }
    }

    pub fn file(&self) -> Option<&File> {
        match self {
            Self::File(file, _) => Some(file),
            Self::Memory(_) => None,
        }
    }

    /// Returns a stream of the bytes from `offset` on. It ends early if the file has shrunk.
    pub fn reader(&self, offset: u64) -> impl Read {
        SourceReader { source: self, offset }
    }

    /// Reads the whole file except for the `holes`, which are left as zeros.
    pub fn read_around(&self, mut holes: Vec<Range<u64>>) -> io::Result<Vec<u8>> {
        if self.len() > MAX_READ_BYTES {
            return Err(ehbpf_elf::Error::TooLarge.into());
        }
        let mut bytes = vec![0; self.len() as usize];
        holes.retain(|hole| hole.start < self.len());
        holes.sort_by_key(|hole| hole.start);
        holes.push(self.len()..self.len());
        let mut offset = 0;
        for hole in holes {
            if let Some(part) = bytes.get_mut(offset as usize..hole.start as usize) {
                self.reader(offset).read_exact(part)?;
            }
            offset = offset.max(hole.end);
        }
        Ok(bytes)
    }
}

impl Input for ByteSource {
    fn size(&self) -> io::Result<u64> {
        Ok(self.len())
    }

    fn bytes_at(&self, offset: u64, len: usize) -> io::Result<Cow<'_, [u8]>> {
        match self {
            Self::File(file, _) => file.bytes_at(offset, len),
            Self::Memory(bytes) => {
                let part = bytes.get(offset as usize..).and_then(|rest| rest.get(..len));
                Ok(part.ok_or(io::ErrorKind::UnexpectedEof)?.into())
            }
        }
    }
}

struct SourceReader<'a> {
    source: &'a ByteSource,
    offset: u64,
}

impl Read for SourceReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let start = self.offset.min(self.source.len());
        let wanted = (self.source.len() - start).min(buffer.len() as u64) as usize;
        let size = match self.source {
            ByteSource::File(file, _) => file.read_at(&mut buffer[..wanted], start)?,
            ByteSource::Memory(bytes) => (&bytes[start as usize..]).read(buffer)?,
        };
        self.offset += size as u64;
        Ok(size)
    }
}

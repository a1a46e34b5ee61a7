//! Bytes that are read by offset.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::error::malformed;
use crate::root::require_regular;

/// The most that is held of one section. A sparse or compressed file can claim far more.
pub(super) const MAX_READ_BYTES: u64 = 2 << 30;

/// A window on a file or a buffer. As a [`Read`], it shrinks from the front.
#[derive(Clone)]
pub(crate) struct Source {
    backing: Backing,
    start: u64,
    end: u64,
}

#[derive(Clone)]
enum Backing {
    File(Arc<File>),
    Memory(Arc<[u8]>),
}

impl Source {
    pub fn from_file(file: File) -> io::Result<Self> {
        Ok(Self { start: 0, end: require_regular(&file)?, backing: Backing::File(file.into()) })
    }

    pub fn from_bytes(bytes: Arc<[u8]>) -> Self {
        Self { start: 0, end: bytes.len() as u64, backing: Backing::Memory(bytes) }
    }

    pub fn len(&self) -> u64 {
        self.end - self.start
    }

    pub fn slice(&self, offset: u64, size: u64) -> io::Result<Self> {
        if offset.checked_add(size).is_none_or(|end| end > self.len()) {
            return Err(truncated());
        }
        Ok(Self {
            backing: self.backing.clone(),
            start: self.start + offset,
            end: self.start + offset + size,
        })
    }

    pub fn read_at(&self, offset: u64, size: u64) -> io::Result<Vec<u8>> {
        let mut window = self.slice(offset, size)?;
        if size > MAX_READ_BYTES {
            return Err(too_large());
        }
        let mut bytes = vec![0; size as usize];
        window.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Reads everything but the `holes`, which stay zero.
    pub fn read_around(&self, mut holes: Vec<Range<u64>>) -> io::Result<Vec<u8>> {
        if self.len() > MAX_READ_BYTES {
            return Err(too_large());
        }
        let mut bytes = vec![0; self.len() as usize];
        holes.retain(|hole| hole.start < self.len());
        holes.sort_by_key(|hole| hole.start);
        holes.push(self.len()..self.len());
        let mut offset = 0;
        for hole in holes {
            if let Some(part) = bytes.get_mut(offset as usize..hole.start as usize) {
                self.slice(offset, part.len() as u64)?.read_exact(part)?;
            }
            offset = offset.max(hole.end);
        }
        Ok(bytes)
    }

    pub fn file(&self) -> Option<&File> {
        match &self.backing {
            Backing::File(file) => Some(file),
            Backing::Memory(_) => None,
        }
    }

    pub fn cursor(&self) -> Cursor<'_> {
        Cursor { source: self, position: 0 }
    }
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.len().min(buffer.len() as u64) as usize;
        let buffer = &mut buffer[..size];
        let size = match &self.backing {
            Backing::File(file) => file.read_at(buffer, self.start)?,
            Backing::Memory(bytes) => (&bytes[self.start as usize..]).read(buffer)?,
        };
        self.start += size as u64;
        Ok(size)
    }
}

/// A position in a [`Source`]. The descriptor's own offset, which the caller may share, stays put.
pub(crate) struct Cursor<'a> {
    source: &'a Source,
    position: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let rest = self.source.len().saturating_sub(self.position);
        let size = self.source.slice(self.position, rest)?.read(buffer)?;
        self.position += size as u64;
        Ok(size)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(offset) => offset,
            SeekFrom::End(offset) => self.source.len().saturating_add_signed(offset),
            SeekFrom::Current(offset) => self.position.saturating_add_signed(offset),
        };
        Ok(self.position)
    }
}

pub(super) fn truncated() -> io::Error {
    malformed("truncated, or an offset is out of bounds")
}

pub(super) fn too_large() -> io::Error {
    malformed(format!("larger than {} GiB", MAX_READ_BYTES >> 30))
}

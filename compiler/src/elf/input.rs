//! Where the bytes of a file come from.

use std::borrow::Cow;
use std::io;

/// A file that can be read in parts, so that a large one needn't be held or mapped whole.
pub trait Input {
    /// The length in bytes.
    fn size(&self) -> io::Result<u64>;
    /// Exactly `len` bytes from `offset` on.
    fn bytes_at(&self, offset: u64, len: usize) -> io::Result<Cow<'_, [u8]>>;
}

impl Input for &[u8] {
    fn size(&self) -> io::Result<u64> {
        Ok(self.len() as u64)
    }

    fn bytes_at(&self, offset: u64, len: usize) -> io::Result<Cow<'_, [u8]>> {
        part_of(self, offset, len)
    }
}

impl Input for Vec<u8> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.len() as u64)
    }

    fn bytes_at(&self, offset: u64, len: usize) -> io::Result<Cow<'_, [u8]>> {
        part_of(self, offset, len)
    }
}

fn part_of(bytes: &[u8], offset: u64, len: usize) -> io::Result<Cow<'_, [u8]>> {
    usize::try_from(offset)
        .ok()
        .and_then(|offset| bytes.get(offset..)?.get(..len))
        .map(Cow::Borrowed)
        .ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}

#[cfg(unix)]
impl Input for std::fs::File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn bytes_at(&self, offset: u64, len: usize) -> io::Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; len];
        std::os::unix::fs::FileExt::read_exact_at(self, &mut bytes, offset)?;
        Ok(Cow::Owned(bytes))
    }
}

/// The most that is read or decompressed in one piece.
pub(crate) const MAX_READ: u64 = 512 << 20;

/// Reads a part of the file, after holding its claimed size against the file's.
pub(crate) fn read<'a>(
    input: &'a dyn Input,
    offset: u64,
    len: u64,
    what: &'static str,
) -> Result<Cow<'a, [u8]>, crate::Error> {
    let size = input.size()?;
    if offset.checked_add(len).is_none_or(|end| end > size) {
        return Err(crate::Error::Truncated(what));
    }
    if len > MAX_READ {
        let limit = MAX_READ;
        return Err(crate::Error::TooLarge { what, limit });
    }
    Ok(input.bytes_at(offset, len as usize)?)
}

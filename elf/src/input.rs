//! Where the bytes of a file come from.

use std::borrow::Cow;
use std::io;

/// A file that can be read in parts, so that a large one needn't be held or mapped whole.
pub trait Input {
    /// Returns the length of the file in bytes.
    fn size(&self) -> io::Result<u64>;
    /// Reads exactly `len` bytes, starting at `offset`.
    fn bytes_at(&self, offset: u64, len: usize) -> io::Result<Cow<'_, [u8]>>;
}

impl Input for &dyn Input {
    fn size(&self) -> io::Result<u64> {
        (**self).size()
    }

    fn bytes_at(&self, offset: u64, len: usize) -> io::Result<Cow<'_, [u8]>> {
        (**self).bytes_at(offset, len)
    }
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

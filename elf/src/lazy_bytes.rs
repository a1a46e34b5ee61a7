//! A window on a part of a file, which is read and decompressed only as far as it is asked for.

use std::borrow::Cow;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::compression::Decompressor;
use crate::limits::{MAX_NAME_BYTES, MAX_READ_BYTES, truncate_name};
use crate::{Error, Input};

/// A window on a section, or on any other part of a file. Offsets count from the window's start.
///
/// Clones and slices share what has been decompressed.
#[derive(Clone)]
pub struct LazyBytes<I> {
    start: u64,
    size: u64,
    storage: Storage<I>,
}

#[derive(Clone)]
enum Storage<I> {
    Input(I),
    Memory(Arc<[u8]>),
    Compressed(Arc<Mutex<Decompressor<I>>>),
}

impl<I> Default for LazyBytes<I> {
    fn default() -> Self {
        Self { start: 0, size: 0, storage: Storage::Memory(Arc::default()) }
    }
}

impl<I: Input + Clone> LazyBytes<I> {
    /// Returns a window on the first `size` bytes of `input`.
    pub fn new(input: I, size: u64) -> Self {
        Self { start: 0, size, storage: Storage::Input(input) }
    }

    pub(crate) fn compressed(decompressor: Decompressor<I>, size: u64) -> Self {
        Self { start: 0, size, storage: Storage::Compressed(Mutex::new(decompressor).into()) }
    }

    /// Returns the length in bytes. For a compressed section, that is the length that it claims.
    pub fn len(&self) -> u64 {
        self.size
    }

    /// Returns whether the window has no bytes.
    pub fn is_empty(&self) -> bool {
        self.size == 0
    }

    /// Returns how many decompressed bytes are being kept in memory.
    pub fn held_bytes(&self) -> usize {
        match &self.storage {
            Storage::Compressed(decompressor) => lock(decompressor).held_bytes(),
            _ => 0,
        }
    }

    /// Returns a window on `size` bytes at `offset`, without reading them.
    pub fn slice(&self, offset: u64, size: u64) -> Result<Self, Error> {
        check_range(offset, size, self.size)?;
        Ok(Self { start: self.start + offset, size, storage: self.storage.clone() })
    }

    /// Reads exactly `size` bytes at `offset`.
    pub fn read(&self, offset: u64, size: u64) -> Result<Cow<'_, [u8]>, Error> {
        check_range(offset, size, self.size)?;
        if size > MAX_READ_BYTES {
            return Err(Error::TooLarge);
        }
        let start = self.start + offset;
        Ok(match &self.storage {
            Storage::Input(input) => input.bytes_at(start, size as usize)?,
            Storage::Memory(bytes) => bytes[start as usize..][..size as usize].into(),
            Storage::Compressed(decompressor) => {
                lock(decompressor).prefix(start + size)?[start as usize..].to_vec().into()
            }
        })
    }

    /// Reads `size` bytes at `offset`, or fewer if the window ends sooner.
    pub fn read_up_to(&self, offset: u64, size: u64) -> Result<Cow<'_, [u8]>, Error> {
        self.read(offset, size.min(self.size.saturating_sub(offset)))
    }

    /// Reads the whole window.
    pub fn into_bytes(mut self) -> Result<Vec<u8>, Error> {
        // If nothing else shares the decompressed bytes, they need not be copied.
        if let Storage::Compressed(shared) = &mut self.storage
            && let Some(decompressor) = Arc::get_mut(shared).filter(|_| self.start == 0)
        {
            let decompressor = decompressor.get_mut().unwrap_or_else(PoisonError::into_inner);
            return decompressor.finish(self.size);
        }
        self.read(0, self.size).map(Cow::into_owned)
    }

    /// Reads the whole window into memory, so that it no longer keeps the file open.
    pub fn into_memory(self) -> Result<Self, Error> {
        Ok(Self { start: 0, size: self.size, storage: Storage::Memory(self.into_bytes()?.into()) })
    }

    /// Reads the NUL-terminated string at `offset`, and converts it with [`truncate_name`].
    pub fn string(&self, offset: u64) -> Result<String, Error> {
        for window in [256, 4 << 10, MAX_NAME_BYTES + 1] {
            let bytes = self.read_up_to(offset, window as u64)?;
            match memchr::memchr(0, &bytes) {
                Some(end) => return Ok(truncate_name(&bytes[..end]).into_owned()),
                None if bytes.len() > MAX_NAME_BYTES => {
                    return Ok(truncate_name(&bytes).into_owned());
                }
                None => {}
            }
        }
        Err(Error::corrupt("a string has no terminating NUL"))
    }

    /// Reads a table from start to end, and passes it to `visit` a few thousand records at a time.
    pub(crate) fn for_each_batch(
        &self,
        record_size: u64,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<(), Error> {
        if self.size > MAX_READ_BYTES {
            return Err(Error::TooLarge);
        }
        let batch = record_size * 4096;
        for offset in (0..self.size).step_by(batch as usize) {
            visit(&self.read_up_to(offset, batch)?);
        }
        Ok(())
    }
}

/// Fails unless `size` bytes at `offset` lie within the first `total` bytes.
pub(crate) fn check_range(offset: u64, size: u64, total: u64) -> Result<(), Error> {
    match offset.checked_add(size) {
        Some(end) if end <= total => Ok(()),
        _ => Err(Error::OutOfBounds),
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

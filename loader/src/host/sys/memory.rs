//! Memory shared with the kernel.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use zerocopy::{FromBytes, IntoBytes};

/// A BPF array or a perf ring. The kernel changes it at any time, so it is only ever seen as
/// atomic words.
pub struct SharedMemory {
    start: NonNull<AtomicU64>,
    words: usize,
}

// SAFETY: it is only reached through atomics, and belongs to no thread.
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    pub fn map(descriptor: BorrowedFd<'_>, bytes: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing of ours is replaced.
        let start =
            unsafe { mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, descriptor, 0) }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, words: bytes / 8 })
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page aligned, this long, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.words) }
    }

    /// The word at a byte offset.
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        &self.words()[offset / 8]
    }

    /// A copy of the struct at an aligned offset, whose size is a whole number of words.
    pub fn read<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        let words = &self.words()[offset / 8..][..size_of::<T>() / 8];
        for (word, bytes) in words.iter().zip(value.as_mut_bytes().as_chunks_mut().0) {
            *bytes = word.load(Ordering::Relaxed).to_ne_bytes();
        }
        value
    }

    /// Copies `bytes` to an aligned offset, padded with zeros to a whole word.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let words = &self.words()[offset / 8..][..bytes.len().div_ceil(8)];
        for (word, chunk) in words.iter().zip(bytes.chunks(8)) {
            let mut padded = [0; 8];
            padded[..chunk.len()].copy_from_slice(chunk);
            word.store(u64::from_ne_bytes(padded), Ordering::Relaxed);
        }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: no borrow of the words outlives `self`.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.words * 8) };
    }
}

/// A mapping of a file that can't be read or written, for the kernel to tell which file that is.
pub struct Window(*mut std::ffi::c_void);

impl Window {
    pub fn on(file: BorrowedFd<'_>) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so nothing of ours is replaced.
        Ok(Self(unsafe {
            mmap(ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE, file, 0)
        }?))
    }

    pub fn address(&self) -> u64 {
        self.0 as u64
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: it is our own mapping, and nothing refers to it.
        let _ = unsafe { munmap(self.0, 1) };
    }
}

/// Copies a part of our own memory. `/proc/self/mem` is root's if our file has capabilities.
pub fn copy_own(addresses: std::ops::Range<u64>) -> io::Result<Vec<u8>> {
    let copy = File::from(memfd_create("copy", MemfdFlags::CLOEXEC)?);
    let mut bytes = vec![0; (addresses.end - addresses.start) as usize];
    // SAFETY: the kernel only reads there, and fails if it can't.
    let written = unsafe { libc::write(copy.as_raw_fd(), addresses.start as _, bytes.len()) };
    super::checked(written as libc::c_long)?;
    copy.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}

/// Has one of our own mappings of a file's code be read from the file again, without the
/// breakpoints that uprobes have put in it.
pub fn restore_code(addresses: &std::ops::Range<u64>) -> io::Result<()> {
    let (start, bytes) = (addresses.start as _, (addresses.end - addresses.start) as usize);
    // SAFETY: we never write to code, so its pages come back as we know them.
    Ok(unsafe { rustix::mm::madvise(start, bytes, rustix::mm::Advice::LinuxDontNeed) }?)
}

/// A file of the kernel's that never changes, such as its BTF.
pub struct Constant {
    start: NonNull<u8>,
    bytes: usize,
}

impl Constant {
    /// Refuses a file outside sysfs, which somebody could change or cut short under us.
    pub fn map(path: &str) -> io::Result<Self> {
        let file = File::open(path)?;
        if !super::FileSystem::Sys.holds(&file) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let bytes = file.metadata()?.len() as usize;
        // SAFETY: the kernel picks the address, so nothing of ours is replaced.
        let start =
            unsafe { mmap(ptr::null_mut(), bytes, ProtFlags::READ, MapFlags::PRIVATE, file, 0) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, bytes })
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping is this long, never written to, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.bytes) }
    }
}

impl Drop for Constant {
    fn drop(&mut self) {
        // SAFETY: no borrow of the bytes outlives `self`.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}

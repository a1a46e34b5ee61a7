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

/// A mapped BPF array or perf ring buffer. The kernel may change it at any time, so it is only
/// accessed as atomic words.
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

    /// Returns the word at a byte offset.
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        &self.words()[offset / 8]
    }

    /// Returns a copy of the struct at an aligned offset. Its size must be a whole number of words.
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

/// A `PROT_NONE` mapping of a file. It exists only so that the kernel can tell us how it identifies
/// that file.
pub struct InaccessibleMapping(*mut std::ffi::c_void);

impl InaccessibleMapping {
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

impl Drop for InaccessibleMapping {
    fn drop(&mut self) {
        // SAFETY: it is our own mapping, and nothing refers to it.
        let _ = unsafe { munmap(self.0, 1) };
    }
}

/// Copies a part of our own memory. It can't use `/proc/self/mem`, which only root may open if our
/// executable has file capabilities.
pub fn copy_own(addresses: std::ops::Range<u64>) -> io::Result<Vec<u8>> {
    let copy = File::from(memfd_create("copy", MemfdFlags::CLOEXEC)?);
    let mut bytes = vec![0; (addresses.end - addresses.start) as usize];
    // SAFETY: the kernel only reads there, and fails if it can't.
    let written = unsafe { libc::write(copy.as_raw_fd(), addresses.start as _, bytes.len()) };
    super::checked(written as libc::c_long)?;
    copy.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}

/// Discards the pages of one of our own mappings of a file's code. They are then read from the file
/// again, without the breakpoints that uprobes have put in them.
pub fn restore_code(addresses: &std::ops::Range<u64>) -> io::Result<()> {
    let (start, bytes) = (addresses.start as _, (addresses.end - addresses.start) as usize);
    // SAFETY: we never write to code, so the pages come back with the contents that we expect.
    Ok(unsafe { rustix::mm::madvise(start, bytes, rustix::mm::Advice::LinuxDontNeed) }?)
}

/// A read-only mapping of a sysfs file that never changes, such as the kernel's BTF.
pub struct SysfsMapping {
    start: NonNull<u8>,
    bytes: usize,
}

impl SysfsMapping {
    /// Maps the file. It refuses one outside sysfs, which somebody could change or truncate while
    /// it is mapped.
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

impl Drop for SysfsMapping {
    fn drop(&mut self) {
        // SAFETY: no borrow of the bytes outlives `self`.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}

//! Keeps glibc's allocator from holding on to memory, in a process that runs for months.

/// Makes all threads share one malloc arena, and returns large blocks to the system when they are
/// freed.
pub fn minimize_retention() {
    // SAFETY: these only set numbers, under the allocator's own lock.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

/// Returns the heap's free pages to the system.
pub fn trim() {
    // SAFETY: it touches no block that is in use.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

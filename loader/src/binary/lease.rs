//! A claim on a binary, which keeps it from being evicted.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::TargetBinary;

/// While a binary has a lease, it stays open and its table stays in the kernel.
///
/// Each mapping of a binary holds one, and so does a compile in progress. Code that must only
/// outlive the binary safely holds [`Self::unleased`] instead.
pub struct Lease(Arc<TargetBinary>);

impl Lease {
    pub fn new(binary: Arc<TargetBinary>) -> Self {
        binary.leases.fetch_add(1, Ordering::Relaxed);
        Self(binary)
    }

    /// Returns a reference that doesn't keep the binary from being evicted.
    pub fn unleased(&self) -> Arc<TargetBinary> {
        self.0.clone()
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        Self::new(self.unleased())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.leases.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Deref for Lease {
    type Target = TargetBinary;

    fn deref(&self) -> &TargetBinary {
        &self.0
    }
}

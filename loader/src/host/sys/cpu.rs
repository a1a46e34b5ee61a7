//! Facts that come from the CPU itself, and not from the kernel.

/// Returns the bits of a return address that pointer authentication overwrites. They depend on the
/// running kernel's virtual address size, and there are none on a CPU without the feature.
#[cfg(target_arch = "aarch64")]
pub fn pointer_auth_mask() -> u64 {
    // Bit 55 is clear in user space, and stripping copies it over the signature.
    const EVERY_BIT_SET: u64 = (1 << 55) - 1;
    let mut stripped = EVERY_BIT_SET;
    // SAFETY: this is `xpaclri`, which changes only x30. An older CPU takes it for a `nop`.
    unsafe {
        std::arch::asm!("hint #7", inout("x30") stripped, options(pure, nomem, nostack, preserves_flags));
    }
    EVERY_BIT_SET ^ stripped
}

/// Returns 0, since x86-64 does not sign return addresses.
#[cfg(target_arch = "x86_64")]
pub fn pointer_auth_mask() -> u64 {
    0
}

//! Keeps the kernel's addresses out of profiles, since any one of them undoes KASLR.
//!
//! A location in the kernel's image is stored as its offset from `_text`, which is the same in
//! every boot. The distance of a module or a BPF program from `_text` would reveal where `_text`
//! is, so a location in those has [`NO_ADDRESS`], and only its names.

/// The address of a location whose place is unknown or secret.
pub const NO_ADDRESS: u64 = 0;

/// No kernel has more code than this, even with sanitizers.
const MAX_TEXT_BYTES: u64 = 128 << 20;
/// Where modules and BPF programs begin on x86-64. KASLR may put the image just below.
const X86_64_MODULES: u64 = 0xffff_ffff_c000_0000;

/// Returns whether an address is in the kernel's half of memory.
pub fn is_kernel_address(address: u64) -> bool {
    address.cast_signed() < 0
}

/// Returns what a profile may store for `address`, in a kernel whose `_text` is at `text`. A `text`
/// of 0 means unknown, and leaves an address that is already an offset unchanged.
pub fn kernel_offset(text: u64, address: u64) -> u64 {
    let is_module = text < X86_64_MODULES && address >= X86_64_MODULES;
    let offset = address.checked_sub(text).filter(|&offset| offset < MAX_TEXT_BYTES && !is_module);
    offset.unwrap_or(NO_ADDRESS)
}

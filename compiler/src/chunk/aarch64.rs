//! The direct calls in aarch64 code.

/// Calls `visit` with the address and the target of each `bl`.
pub(super) fn calls(code: &[u8], address: u64, mut visit: impl FnMut(u64, u64)) {
    for (index, &bytes) in code.as_chunks().0.iter().enumerate() {
        let instruction = u32::from_le_bytes(bytes);
        if instruction >> 26 == 0b10_0101 {
            let site = address.wrapping_add(4 * index as u64);
            visit(site, site.wrapping_add_signed(((instruction << 6) as i32 >> 4).into()));
        }
    }
}

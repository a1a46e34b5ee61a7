//! Decodes the aarch64 instructions that the symbolizer needs.

pub(crate) mod calls;
pub(crate) mod plt;
pub(crate) mod steps;

const INSTRUCTION_BYTES: u64 = 4;

/// Returns the address and the word of each aligned instruction in `code`, which lies at `address`.
fn instructions(code: &[u8], address: u64) -> impl Iterator<Item = (u64, u32)> + Clone {
    let skipped = address.wrapping_neg() % INSTRUCTION_BYTES;
    let words = code.get(skipped as usize..).unwrap_or_default().as_chunks().0.iter();
    words.zip(0..).map(move |(&word, index)| {
        (address.wrapping_add(skipped + index * INSTRUCTION_BYTES), u32::from_le_bytes(word))
    })
}

//! What is particular to aarch64 machine code.

pub(crate) mod calls;
pub(crate) mod plt;

const INSTRUCTION_BYTES: u64 = 4;

/// The whole instructions in `code`, which lies at `address`, each with its own address.
fn instructions(code: &[u8], address: u64) -> impl Iterator<Item = (u64, u32)> + Clone {
    let skipped = address.wrapping_neg() % INSTRUCTION_BYTES;
    let words = code.get(skipped as usize..).unwrap_or_default().as_chunks().0.iter();
    words.zip(0..).map(move |(&word, index)| {
        (address.wrapping_add(skipped + index * INSTRUCTION_BYTES), u32::from_le_bytes(word))
    })
}

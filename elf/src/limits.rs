//! The limits on what an ELF file can make us read or allocate.
//! `docs/reference/limits.md` lists the main ones.

use std::borrow::Cow;

/// The most program headers. A look-up by address may try each; a linker writes about a dozen.
pub const MAX_PROGRAM_HEADERS: usize = 1024;
/// The most section headers. A file with more is read as if it had none.
pub const MAX_SECTIONS: usize = 1 << 20;
/// The most that is read of the table of section names.
pub const MAX_SECTION_NAME_BYTES: u64 = 64 << 20;
/// The most note sections, and the most note segments, that are searched for a build ID.
pub const MAX_NOTE_AREAS: usize = 64;
/// The most that is read of one note section or segment.
pub const MAX_NOTE_BYTES: u64 = 1 << 20;
/// The most that is read of the dynamic section.
pub const MAX_DYNAMIC_BYTES: u64 = 64 << 10;
/// The most that is read of a GNU hash table.
pub const MAX_HASH_TABLE_BYTES: u64 = 16 << 20;
/// The longest path of an interpreter or a library, or list of directories to search.
pub const MAX_PATH_BYTES: u64 = 8 << 10;
/// The longest name of a symbol version.
pub const MAX_VERSION_BYTES: usize = 256;
/// The length at which a name is cut. Many symbols can share the bytes of one long name.
pub const MAX_NAME_BYTES: usize = 64 << 10;
/// The most that is read or decompressed in one piece. A sparse file can claim far more.
pub const MAX_READ_BYTES: u64 = 2 << 30;
/// The lower limit that the compiler puts on one piece, such as `.eh_frame`, because what it
/// builds from a piece is several times as large.
pub const MAX_COMPILER_READ_BYTES: u64 = 512 << 20;
/// How many times larger than its stored size a section may be when decompressed, on top of
/// [`FREE_EXPANSION_BYTES`]. DWARF shrinks about five times, and zeros many thousand times.
pub const MAX_EXPANSION: u64 = 256;
/// Any compressed section may decompress to this size, however small it is.
pub const FREE_EXPANSION_BYTES: u64 = 16 << 20;

/// Returns the largest size to which `stored` bytes may decompress.
pub fn max_expanded_size(stored: u64) -> u64 {
    stored.saturating_mul(MAX_EXPANSION).saturating_add(FREE_EXPANSION_BYTES)
}

/// Converts a name to text. A name of more than [`MAX_NAME_BYTES`] is cut, and ends in `…`.
pub fn truncate_name(bytes: &[u8]) -> Cow<'_, str> {
    match bytes.split_at_checked(MAX_NAME_BYTES) {
        Some((start, [_, ..])) => format!("{}…", String::from_utf8_lossy(start)).into(),
        _ => String::from_utf8_lossy(bytes),
    }
}

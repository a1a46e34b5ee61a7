//! Little-endian reads that return `None` when they are out of bounds.

use std::ffi::CStr;

pub(crate) fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

pub(crate) fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// The length at which a string is cut, which bounds the search for its NUL. The names of generic
/// functions do reach several KiB.
const MAX_STRING: usize = 1 << 14;

pub(crate) fn string_at(bytes: &[u8], offset: u32) -> Option<&[u8]> {
    let rest = bytes.get(offset as usize..)?;
    let rest = &rest[..rest.len().min(MAX_STRING)];
    Some(CStr::from_bytes_until_nul(rest).map_or(rest, CStr::to_bytes))
}

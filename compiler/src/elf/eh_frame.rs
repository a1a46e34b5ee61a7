//! Finds `.eh_frame`: by its section header, by `PT_GNU_EH_FRAME`, or by scanning the segments.

use std::borrow::Cow;

use ehbpf_elf::ElfAddress;
use gimli::{BaseAddresses, EhFrameHdr, LittleEndian};

use super::Image;
use crate::Error;
use crate::cfi::entries::{Entries, RawEntry};

/// The most segments that are scanned when no header points to `.eh_frame`.
const MAX_SEARCHED_SEGMENTS: usize = 16;

/// The bytes of `.eh_frame`.
pub(crate) struct EhFrame<'a> {
    pub address: u64,
    pub bytes: Cow<'a, [u8]>,
    /// The offsets of FDEs that only the search table in `.eh_frame_hdr` leads to, because a
    /// damaged length before them stops a walk from entry to entry.
    pub stray_fdes: Vec<usize>,
}

pub(crate) fn find_eh_frame<'a>(image: &'a Image) -> Result<Option<EhFrame<'a>>, Error> {
    if let Some(section) = image.section(".eh_frame") {
        let bytes = image.section_data(section)?;
        let chain_end = Entries::new(&bytes).end();
        // In an intact section, only the zero terminator follows the last entry.
        let broken = bytes[chain_end..].iter().any(|&byte| byte != 0);
        let listed = broken.then(|| search_table(image).ok().flatten()).flatten();
        let fdes = listed.map(|table| table.fdes).unwrap_or_default();
        return Ok(Some(EhFrame::new(section.address, bytes, chain_end, &fdes)));
    }
    if let Some(table) = search_table(image)? {
        let bytes = image.read(table.eh_frame, u64::MAX)?;
        let chain_end = Entries::new(&bytes).end();
        let mut found = EhFrame::new(table.eh_frame, bytes, chain_end, &table.fdes);
        if found.stray_fdes.is_empty() {
            found.bytes = found.bytes[..chain_end].to_vec().into();
        }
        return Ok(Some(found));
    }
    if image.sections().is_empty() {
        return search_segments(image);
    }
    Ok(None)
}

impl<'a> EhFrame<'a> {
    fn new(address: u64, bytes: Cow<'a, [u8]>, chain_end: usize, listed: &[u64]) -> Self {
        let offsets = listed.iter().map(|fde| fde.wrapping_sub(address) as usize);
        let stray = chain_end..bytes.len();
        Self {
            address,
            stray_fdes: offsets.filter(|offset| stray.contains(offset)).collect(),
            bytes,
        }
    }
}

/// The ELF addresses that `.eh_frame_hdr` gives for `.eh_frame` and for each of its FDEs.
struct SearchTable {
    eh_frame: u64,
    fdes: Vec<u64>,
}

fn search_table(image: &Image) -> Result<Option<SearchTable>, Error> {
    let Some(segment) = image.headers.eh_frame_hdr else {
        return Ok(None);
    };
    // Removing the section leaves its program header behind, pointing at zeros or at nothing.
    if image.headers.segments.offset_of(ElfAddress(segment.address)).is_none() {
        return Ok(None);
    }
    let bytes = image.read(segment.address, segment.size)?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(segment.address);
    let Ok(header) = EhFrameHdr::new(&bytes, LittleEndian).parse(&bases, 8) else {
        return Ok(None);
    };
    let eh_frame = header.eh_frame_ptr().pointer();
    let mut fdes = Vec::new();
    if let Some(table) = header.table() {
        let mut entries = table.iter(&bases);
        while let Ok(Some((_, fde))) = entries.next() {
            fdes.push(fde.pointer());
        }
    }
    let mapped = image.headers.segments.offset_of(ElfAddress(eh_frame)).is_some();
    Ok(mapped.then_some(SearchTable { eh_frame, fdes }))
}

/// Scans the segments for the longest chain of entries that starts with a CIE. This is needed for
/// a static executable without section headers, in which nothing points to `.eh_frame`.
fn search_segments<'a>(image: &'a Image) -> Result<Option<EhFrame<'a>>, Error> {
    let mut best: Option<EhFrame> = None;
    for segment in image.headers.segments.iter().take(MAX_SEARCHED_SEGMENTS) {
        let Ok(bytes) = image.read(segment.address, segment.size) else {
            continue;
        };
        let mut at = (segment.address.wrapping_neg() % 4) as usize;
        while let Some(rest) = bytes.get(at..) {
            let len = chain_len(rest);
            if len > best.as_ref().map_or(0, |best| best.bytes.len()) {
                best = Some(EhFrame {
                    address: segment.address.wrapping_add(at as u64),
                    bytes: rest[..len].to_vec().into(),
                    stray_fdes: Vec::new(),
                });
            }
            at += len.next_multiple_of(4).max(4);
        }
    }
    Ok(best)
}

/// Returns the length in bytes of the chain of entries at the start of `bytes`. The chain ends
/// before the first FDE that doesn't point to one of the CIEs before it.
fn chain_len(bytes: &[u8]) -> usize {
    // A chain starts with a CIE: an id of zero, version 1 or 3, and an augmentation that starts with `z`.
    if !matches!(bytes.get(4..10), Some([0, 0, 0, 0, 1 | 3, b'z'])) {
        return 0;
    }
    let mut cies = Vec::new();
    let mut len = 0;
    for entry @ RawEntry { offset, end, .. } in Entries::new(bytes) {
        match entry.eh_frame_cie() {
            None => cies.push(offset),
            Some(cie) if cies.binary_search(&cie).is_ok() => {}
            Some(_) => break,
        }
        len = end;
    }
    len
}
